# Zensical's settings. They are read beside the pages that pages.py has gathered.
site_name: lossd
docs_dir: pages
site_dir: html
theme:
  font: false # Or they would come from another host.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
extra_css: [assets/katex.min.css, assets/site.css]
markdown_extensions:
  - attr_list
  - tables
  - toc: {permalink: true, toc_depth: 3}
  - pymdownx.arithmatex: {generic: true, inline_syntax: [round], block_syntax: [square]}
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            heading_level: 2
            inherited_members: [forward]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            # Besides private names, the members that only lossd's own modules use.
            filters:
              - "!^_(?!_call__)"
              - "!^(to_proto|from_proto|settings|native|with_authorities|inputs|arrays|room|contributing)$"
              - "!^(find|find_ticket|for_a_server|number_of|by_teacher|on_host|versions|route|teachers|index|tokens|choice)$"
nav:
  - Start:
      - README.md
      - docs/start.md
      - docs/install.md
      - CHANGELOG.md
  - Train:
      - docs/trainers.md
      - docs/distillation.md
      - docs/states.md
      - docs/liger.md
      - docs/python.md
      - docs/cpp.md
  - Operate:
      - docs/server.md
      - docs/security.md
      - docs/operations.md
  - Look up:
      - docs/losses.md
      - docs/operators.md
      - docs/performance.md
      - docs/protocol.md
  - Reference:
      - docs/reference/python.md
      - docs/reference/torch.md
      - docs/reference/trainers.md
      - docs/reference/jax.md
      - docs/reference/commands.md
      - docs/reference/server.md
      - docs/reference/messages.md
  - Maintain:
      - docs/architecture.md
      - docs/adding-a-loss.md
