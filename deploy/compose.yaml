# A server and a teacher worker on one machine, for trainers on that machine. See docs/operations.md.
name: lossd

x-confined: &confined
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # The containers read the secrets as members of this group.
  group_add: ["${LOSSD_SECRETS_GID:?set it to the id of the group that may read LOSSD_SECRETS}"]

services:
  server:
    <<: *confined
    build: {context: .., target: server}
    command:
      - --device=cuda
      - --tenants_file=/etc/lossd/tenants.yaml
      - --grace_period=120s
    stop_grace_period: 130s
    mem_limit: ${LOSSD_MEMORY:-64g}
    # There is no TLS, so they are published on loopback alone.
    ports: ["127.0.0.1:50551:50551", "127.0.0.1:50552:50552"]
    # A folder, since a file that is mounted alone does not follow its replacement.
    volumes:
      - type: bind
        source: ${LOSSD_SECRETS:?set it to the folder of server/tenants.yaml and worker/token}/server
        target: /etc/lossd
        read_only: true
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, capabilities: [gpu], device_ids: ["${LOSSD_SERVER_GPU:-0}"]}]

  teacher:
    <<: *confined
    build: {context: .., target: teacher}
    command:
      - ${LOSSD_TEACHER:?set it to a model on the Hugging Face hub}
      - --name=teacher
      - --address=server:50551
      - --device=cuda
      - --ready-file=/tmp/ready
    environment:
      LOSSD_TOKEN_FILE: /etc/lossd/token
      # Its link to the server is Compose's own bridge, which never leaves this machine.
      LOSSD_ENCRYPTED_LINK: "1"
      HF_TOKEN_PATH: /etc/lossd/hub-token
    depends_on: [server]
    healthcheck:
      test: [CMD, test, -e, /tmp/ready]
      start_period: 1h
    tmpfs: [/tmp]
    volumes:
      - {type: bind, source: "${LOSSD_SECRETS}/worker", target: /etc/lossd, read_only: true}
      - {type: volume, source: models, target: /cache}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, capabilities: [gpu], device_ids: ["${LOSSD_TEACHER_GPU:-1}"]}]

volumes:
  models: {}
