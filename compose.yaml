# docs/deploy.md says how to make the two secret files.
services:
  analyst:
    build: .
    image: analyst-stream
    pull_policy: build # without this, `up` keeps the old image after an upgrade
    restart: unless-stopped
    ports:
      - 127.0.0.1:8000:8000
    environment:
      ANALYST_TOKEN_FILE: /run/secrets/token
      ANTHROPIC_API_KEY_FILE: /run/secrets/api_key
      ANALYST_SHUTDOWN_SECONDS: 50
    stop_grace_period: 60s # the shutdown, and time to put the engines away
    secrets:
      - token
      - api_key
    read_only: true
    volumes:
      - data:/data
      - /tmp # not a tmpfs, where the agent's drafts would count as memory
    tmpfs:
      - /home/analyst:uid=1000,gid=1000,size=16m
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true
    mem_limit: 4g # see "Sizing" in docs/performance.md
    memswap_limit: 4g # the same, so that a greedy script is killed and does not swap
    pids_limit: 4096 # threads count too
    logging: # by default Docker's log grows for ever
      driver: json-file
      options:
        max-size: 20m
        max-file: "5"

secrets:
  token:
    file: .secrets/token
  api_key:
    file: .secrets/api_key

volumes:
  data:
