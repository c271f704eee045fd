version: v2
lint:
  use:
    - STANDARD
    - COMMENTS
  except:
    - COMMENT_ONEOF
breaking:
  use:
    - FILE
