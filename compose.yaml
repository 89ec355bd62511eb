# One operator and three sites on one computer. See docs/deployment.md.
# Each has a volume of its own. They share only `exchange`, for the public JSON files.
name: tppr

x-party: &party
  build: .
  init: true
  restart: unless-stopped
  stop_grace_period: 40s
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  operator:
    <<: *party
    command: [operator.sh, operator, /exchange]
    volumes: ["operator:/data", "exchange:/exchange"]
  north:
    <<: *party
    command: [site.sh, north, /exchange, /images]
    volumes: ["north:/data", "exchange:/exchange", "${IMAGES:-./sites/month1}/a:/images:ro"]
  south:
    <<: *party
    command: [site.sh, south, /exchange, /images]
    volumes: ["south:/data", "exchange:/exchange", "${IMAGES:-./sites/month1}/b:/images:ro"]
  west:
    <<: *party
    command: [site.sh, west, /exchange, /images]
    volumes: ["west:/data", "exchange:/exchange", "${IMAGES:-./sites/month1}/c:/images:ro"]

volumes:
  operator:
  north:
  south:
  west:
  exchange:
