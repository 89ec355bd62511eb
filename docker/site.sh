#!/bin/sh
# site.sh NAME EXCHANGE SOURCE [FLAG]...: make the site once, offer its request, and join.
set -eu
name=$1 exchange=$2
shift 2

if [ ! -d site ]; then
    until [ -f "$exchange/invitation.json" ]; do sleep 1; done
    tppr site create site --invitation "$exchange/invitation.json" --name "$name"
fi
cp site/request.json "$exchange/$name.json"
exec tppr site join site "$@"
