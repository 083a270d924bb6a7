# Two cameras and a broker. Put model.etta beside this file, and GATE, YARD and BROKER_PASSWORD in .env. Then:
#   docker compose up
services:
  edge-tta:
    build: { context: .., dockerfile: docker/Dockerfile }
    command: run --site /site/site.toml --state /data/states --output /dev/null
    environment:
      GATE: ${GATE:?}
      YARD: ${YARD:?}
      EDGE_TTA_MQTT: mqtt://edge:${BROKER_PASSWORD:?}@broker
    volumes: ["./site.toml:/site/site.toml:ro", "./model.etta:/site/model.etta:ro", "states:/data"]
    mem_limit: 288m
    restart: unless-stopped

  broker:
    image: eclipse-mosquitto:2
    command:
      - sh
      - -ec
      - |
        rm -f /tmp/logins
        mosquitto_passwd -b -c /tmp/logins edge "$$BROKER_PASSWORD"
        printf 'listener 1883\npassword_file /tmp/logins\n' > /tmp/mosquitto.conf
        exec mosquitto -c /tmp/mosquitto.conf
    user: mosquitto
    environment:
      BROKER_PASSWORD: ${BROKER_PASSWORD:?}
    ports: ["127.0.0.1:1883:1883"]  # leave out the address for a Home Assistant on another machine
    restart: unless-stopped

volumes:
  states:
