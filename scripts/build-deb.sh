#!/usr/bin/env bash
# Packages target/release/lanegate as target/lanegate_VERSION_ARCHITECTURE.deb, and prints that path.
# An argument replaces the package's version.
set -euo pipefail
cd "$(dirname "$0")/.."
umask 022

readonly PROGRAM=target/release/lanegate
version=${1:-$($PROGRAM --version | cut -d' ' -f2)}
architecture=$(dpkg --print-architecture)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/debian/lanegate
share=$root/usr/share

# put FILE... FOLDER: installs the files with mode 644, and creates the folder if needed.
put() {
  install -D -m 644 -t "${!#}" "${@:1:$#-1}"
}

install -D --strip -t "$root/usr/bin" $PROGRAM
put packaging/lanegate@.service "$root/lib/systemd/system"
install -D -m 644 packaging/lanegate.sysusers "$root/usr/lib/sysusers.d/lanegate.conf"
install -D -m 644 packaging/lanegate.logrotate "$root/etc/logrotate.d/lanegate"
put packaging/monitoring/{alerts.yml,dashboard.json} "$share/lanegate"

$PROGRAM --write-manuals "$work/manuals"
cp packaging/lanegate.conf.5 "$work/manuals"
gzip -9n "$work"/manuals/*.[58]
put "$work"/manuals/*.5.gz "$share/man/man5"
put "$work"/manuals/*.8.gz "$share/man/man8"
install -D -m 644 "$work/manuals/lanegate.bash" "$share/bash-completion/completions/lanegate"
put "$work/manuals/lanegate.fish" "$share/fish/vendor_completions.d"
put "$work/manuals/_lanegate" "$share/zsh/vendor-completions"

put README.md SECURITY.md CONTRIBUTING.md "$share/doc/lanegate"
put docs/*.md docs/*.svg "$share/doc/lanegate/docs"
put docs/how-to/*.md "$share/doc/lanegate/docs/how-to"
put packaging/keepalived.conf "$share/doc/lanegate/packaging"
{
  printf 'Lanegate is under the Apache License 2.0 (/usr/share/common-licenses/Apache-2.0) or, at your choice, this:\n\n'
  cat LICENSE-MIT
} >"$share/doc/lanegate/copyright"

touch "$work/debian/control"
libraries=$(cd "$work" && dpkg-shlibdeps --warnings=0 -O debian/lanegate/usr/bin/lanegate)
size=$(du -sk "$root" | cut -f1)
install -D -t "$root/DEBIAN" packaging/{postinst,prerm,postrm}
sed -e "s/@VERSION@/$version/; s/@ARCHITECTURE@/$architecture/; s/@SIZE@/$size/" \
  -e "s/@LIBRARIES@/${libraries#shlibs:Depends=}/" packaging/control >"$root/DEBIAN/control"
echo /etc/logrotate.d/lanegate >"$root/DEBIAN/conffiles"
(cd "$root" && find lib usr -type f -exec md5sum {} + >DEBIAN/md5sums)

package=target/lanegate_${version}_$architecture.deb
dpkg-deb --root-owner-group --build "$root" "$package" >&2
echo "$package"
