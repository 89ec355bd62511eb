#!/bin/sh
# operator.sh HOST EXCHANGE: make the federation once, offer its invitation in EXCHANGE, and serve.
set -eu

[ -d hub ] || tppr federation create hub --host "$1"
cp hub/invitation.json "$2/.invitation.json"
mv "$2/.invitation.json" "$2/invitation.json"
exec tppr federation start hub
