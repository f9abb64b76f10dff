//! Lanegate with strongSwan in one guest, and Linux's own ESP with strongSwan in another.
//!
//! ```text
//! lan ───────── gateway ──────── internet ──────── far ───────── remote
//! 10.1.0.2      198.51.100.1        │              192.0.2.2     10.50.0.2
//! fd01::2       2001:db8::1         │              2001:db8:2::2 fd50::2
//!                                 client 203.0.113.2
//! ```

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::support::guest::{Guest, Machine, Model, Nic};
use crate::support::how_to::blocks;
use crate::support::lab::{Host, Lab, eventually, tool};
use crate::support::variant::{Driver, Variant};

pub const REMOTE: [&str; 2] = ["10.50.0.2", "fd50::2"];
const PLUGINS: &str = "random,nonce,openssl,kdf,kernel-netlink,socket-default,vici";
pub const START_CHARON: &str = "rm -f /var/run/charon.vici; charon >> charon.log 2>&1 &
    until [[ -S /var/run/charon.vici ]]; do sleep 0.1; done; swanctl --load-all --file /swanctl.conf >/dev/null 2>&1";
const NICS: [(&str, &str); 2] = [("wan", "10.0"), ("lan", "11.0")];

/// The how-to's swanctl.conf for the gateway.
pub fn near_connection() -> String {
    blocks("ipsec-site-to-site", "swanctl").concat()
}

/// The same connection as the far end has it: with the two sides exchanged, and without an interface id.
pub fn mirrored(connection: &str) -> String {
    let lines = connection.lines().filter(|line| !line.contains("if_id"));
    let text = lines.map(|line| format!("{line}\n")).collect::<String>();
    text.replace("local", "\0").replace("remote", "local").replace('\0', "remote")
}

pub struct Network {
    pub gateway: Guest,
    pub far: Guest,
    pub lan: Host,
    pub remote: Host,
    pub internet: Host,
    variant: Variant,
    pub lab: Lab,
}

fn charon() -> PathBuf {
    let installed = Path::new("/usr/lib/ipsec/charon");
    if installed.exists() { installed.into() } else { tool("charon").canonicalize().unwrap() }
}

impl Network {
    pub fn boot(variant: Variant) -> Self {
        let lab = Lab::new();
        let [lan, gateway, internet, far, remote] =
            ["lan", "gateway", "internet", "far", "remote"].map(|it| lab.host(it));
        for (guest, inside, name, [v4, v6], routers) in [
            (&gateway, &lan, "gateway", ["10.1.0.", "fd01::"], ["198.51.100.2/24", "2001:db8::2/64"]),
            (&far, &remote, "far", ["10.50.0.", "fd50::"], ["192.0.2.1/24", "2001:db8:2::1/64"]),
        ] {
            guest.connect("lan", inside, "eth0");
            guest.connect("wan", &internet, name);
            internet.add_addresses(name, &routers);
            inside.add_addresses("eth0", &[&format!("{v4}2/24"), &format!("{v6}2/64")]);
            inside.sh(&format!("ip route add default via {v4}1; ip route add default via {v6}1"));
        }
        internet.forward();
        let plugins = PLUGINS.replace(',', " ");
        // Short timeouts let the daemon get over a lost message or a killed peer within a test's patience.
        let settings = format!(
            "charon {{\nload = {plugins}\nretransmit_timeout = 2\nretransmit_base = 1\nfilelog {{\nstderr {{\ndefault = 1\n}}\n}}\n}}\n\
             swanctl {{\nload = random\n}}\n"
        );
        lab.write("strongswan.conf", settings);
        let (charon, libraries) =
            (charon(), format!("/usr/lib/ipsec/plugins/libstrongswan-{{{PLUGINS}}}.so"));
        let [bird, birdc] = ["bird", "birdc"].map(|name| tool(name).canonicalize().unwrap());
        let programs = [&charon, &bird, &birdc].map(|it| it.to_str().unwrap());
        // Ending a thread needs libgcc_s, which no program links to.
        let programs = [&programs[..], &["/usr/sbin/swanctl", &libraries, "/lib/*/libgcc_s.so.1"]].concat();
        let nics = NICS.map(|(link, slot)| Nic::new(link, Model::Virtio, slot));
        let boot = |host: &Host, has_lanegate| {
            let machine = Machine {
                nics: &nics,
                files: &["strongswan.conf"],
                programs: &programs,
                has_lanegate,
                ..Machine::default()
            };
            let guest = Guest::boot(&lab, host, &machine);
            guest.sh(
                "mkdir -p /etc; mv strongswan.conf /etc; ip link set lo up
                 /bin/modprobe --all xfrm_user xfrm_interface esp4 esp6 authenc authencesn cbc ctr gcm ghash-generic \
                   chacha20poly1305 chacha_generic poly1305_generic sha512_generic seqiv echainiv drbg
                 echo 0 > /proc/sys/net/ipv6/conf/default/accept_dad; echo 0 | tee /proc/sys/net/ipv6/conf/*/accept_dad
                 echo 1 | tee /proc/sys/net/ipv4/ip_forward /proc/sys/net/ipv6/conf/all/forwarding",
            );
            guest
        };
        let (gateway, far) = (boot(&gateway, true), boot(&far, false));
        far.sh(&addresses(
            ["192.0.2.2/24", "2001:db8:2::2/64", "10.50.0.1/24", "fd50::1/64"],
            ["192.0.2.1", "2001:db8:2::1"],
        ));
        let network = Self { gateway, far, lan, remote, internet, variant, lab };
        network.prepare_ports();
        network
    }

    fn prepare_ports(&self) {
        let addresses = addresses(
            ["198.51.100.1/24", "2001:db8::1/64", "10.1.0.1/24", "fd01::1/64"],
            ["198.51.100.2", "2001:db8::2"],
        );
        if self.variant.driver == Driver::Xdp {
            return drop(self.gateway.sh(&addresses));
        }
        write(&self.gateway, "addresses.sh", &addresses);
        self.gateway.sh(
            "/bin/modprobe uio_pci_generic; echo 256 > /proc/sys/vm/nr_hugepages
             mkdir -p /dev/hugepages; mount -t hugetlbfs huge /dev/hugepages; cd /sys/bus/pci
             for nic in 0000:00:1{0,1}.0; do
               echo uio_pci_generic > devices/$nic/driver_override; echo $nic > drivers/virtio-pci/unbind; echo $nic > drivers_probe
             done",
        );
    }

    /// Writes a how-to's file as `wg0.conf`, for the variant's driver and threads.
    pub fn configure(&self, page: &str, more: &str) {
        let mut file = format!("{}\n{more}\n[Interface]\n{}", blocks(page, "ini")[0], self.variant.lines());
        if self.variant.driver == Driver::Dpdk {
            for (number, (_, slot)) in NICS.iter().enumerate() {
                let port = format!("Driver = dpdk\nDevice = 0000:00:{slot}\nHostLink = eth{number}");
                file = file.replace(&format!("Driver = xdp\nDevice = eth{number}"), &port);
            }
            file += "PostUp = bash /addresses.sh\n";
        }
        write(&self.gateway, "wg0.conf", &file);
    }

    pub fn start(&self, near: &str, far: &str) {
        self.gateway.sh("lanegate up /wg0.conf 2>> lanegate.log");
        for (guest, connection) in [(&self.far, far), (&self.gateway, near)] {
            write(guest, "swanctl.conf", connection);
            guest.sh(START_CHARON);
        }
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&self.gateway.sh("lanegate status wg0 --json || true")).unwrap()
    }

    /// The IPsec tunnel's part of the status.
    pub fn tunnel(&self) -> Value {
        self.status()["peers"]
            .as_array()
            .unwrap()
            .iter()
            .find(|it| it["protocol"] == "ipsec")
            .unwrap()
            .clone()
    }

    pub fn await_diagnosis(&self, words: &str) {
        eventually(&format!("the status says `{words}`"), || {
            self.tunnel()["diagnosis"].to_string().contains(words)
        });
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let state =
                "tail -n 60 charon.log; swanctl --list-sas; grep -v '\\s0$' /proc/net/xfrm_stat; ip route";
            println!("--- the far end ---\n{}", self.far.run(&format!("set +e; {state}")).1);
            println!(
                "--- the gateway ---\n{}",
                self.gateway.run(&format!("set +e; {state}; tail -n 40 lanegate.log; lanegate status wg0")).1
            );
        }
    }
}

/// The commands that give the outside link and the inside link each an address of both IP versions.
fn addresses([wan4, wan6, lan4, lan6]: [&str; 4], [router4, router6]: [&str; 2]) -> String {
    format!(
        "ip link set eth0 up; ip address add {wan4} dev eth0; ip address add {wan6} dev eth0
         ip link set eth1 up; ip address add {lan4} dev eth1; ip address add {lan6} dev eth1
         ip route add default via {router4}; ip route add default via {router6}"
    )
}

pub fn write(guest: &Guest, name: &str, text: &str) {
    guest.sh(&format!("umask 077; cat > /{name} <<'END_OF_FILE'\n{text}\nEND_OF_FILE"));
}
