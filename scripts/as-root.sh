#!/usr/bin/env bash
# Runs a command as root, and asks for sudo only if we are not.
if ((EUID == 0)); then
  PATH=$PATH:/usr/sbin:/sbin exec "$@"
fi
exec sudo env "PATH=$PATH:/usr/sbin:/sbin" "$@"
