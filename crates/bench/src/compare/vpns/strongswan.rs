//! strongSwan with IKEv2: on the kernel's ESP if it has that, and else on its own, `kernel-libipsec`.

use anyhow::Result;

use super::{Pinning, Trigger, Vpn, pinned};
use crate::compare::network::*;
use crate::host::{Host, require, taskset};

const PLUGINS: &str = "random nonce openssl aesni gcm chapoly hmac kdf sha2 aes";
const SWANCTL: &str = "STRONGSWAN_CONF=strongswan.conf swanctl";
const SOCKET: &str = "--uri unix://$PWD/vici";

pub struct StrongSwan {
    proposal: &'static str,
    has_kernel_esp: bool,
}

impl StrongSwan {
    pub fn new(proposal: &'static str) -> Self {
        Self { proposal, has_kernel_esp: false }
    }

    fn connection(&self, edge: usize, is_hub: bool) -> String {
        let mut addresses = underlay(edge);
        let mut networks = [beyond(edge).join(","), behind(edge)];
        if !is_hub {
            addresses.reverse();
            networks.reverse();
        }
        let [local, remote] = addresses;
        let [near, far] = networks;
        let proposal = self.proposal;
        format!(
            "edge{edge} {{\nversion = 2\nmobike = no\nlocal_addrs = {local}\nremote_addrs = {remote}\n\
             proposals = aes128gcm16-prfsha256-x25519\nlocal {{\nauth = psk\n}}\nremote {{\nauth = psk\n}}\n\
             children {{\nnet {{\nlocal_ts = {near}\nremote_ts = {far}\nesp_proposals = {proposal}\n}}\n}}\n}}\n"
        )
    }

    /// `edges` are those that this gateway has connections for.
    fn start(&self, host: &mut Host, edges: &[usize], is_hub: bool, pinning: &Pinning) -> Result<()> {
        let esp = if self.has_kernel_esp { "" } else { "kernel-libipsec" };
        let folder = host.folder().display();
        let settings = format!(
            "charon {{\nload = {PLUGINS} {esp} kernel-netlink socket-default vici\ninstall_routes = no\n\
             plugins {{\nvici {{\nsocket = unix://{folder}/vici\n}}\n}}\nfilelog {{\nstderr {{\ndefault = 0\n}}\n}}\n}}\n\
             swanctl {{\nload = pem\n}}\n"
        );
        host.write("strongswan.conf", &settings)?;
        let connections: String = edges.iter().map(|edge| self.connection(*edge, is_hub)).collect();
        let secrets = "secrets {\nike {\nsecret = only-for-a-benchmark\n}\n}\n";
        host.write("swanctl.conf", &format!("connections {{\n{connections}}}\n{secrets}"))?;
        // Each daemon needs a /run of its own for its process id.
        host.spawn(&format!(
            "{} unshare --mount sh -c 'mount -t tmpfs run /run; STRONGSWAN_CONF=strongswan.conf exec charon'",
            taskset(pinned(pinning, is_hub))
        ))?;
        host.wait_until("strongSwan listens", |host| host.folder().join("vici").exists())?;
        let mut script = format!("{SWANCTL} --load-all --file $PWD/swanctl.conf {SOCKET}\n");
        // The device's MTU must stay 1400, as the daemon reads no more than that.
        script.extend((!self.has_kernel_esp).then_some("ip link set ipsec0 txqueuelen 1000\n"));
        for &edge in edges {
            let next_hop = match self.has_kernel_esp {
                true => format!("via {}", underlay(edge)[usize::from(is_hub)]),
                false => "dev ipsec0".into(),
            };
            script += &routes(edge, is_hub, &next_hop);
        }
        // The kernel would send in the clear what no policy covers yet, and so seem to have connected.
        script.extend((self.has_kernel_esp && !is_hub).then_some(
            "ip xfrm policy add dir out src 10.1.0.0/24 dst 10.3.0.0/24 priority 9999999 action block\n",
        ));
        host.sh(&script).map(drop)
    }
}

fn initiate(host: &Host) -> Result<()> {
    host.sh(&format!("{SWANCTL} --initiate --child net --timeout 20 {SOCKET}")).map(drop)
}

impl Vpn for StrongSwan {
    fn prepare(&mut self, network: &mut Network, pinning: &Pinning) -> Result<()> {
        require("charon").and(require("swanctl"))?;
        network.give_all_to_kernel()?;
        let trial = "ip xfrm state add src 192.0.2.1 dst 192.0.2.2 proto esp spi 256 mode tunnel \
                     aead 'rfc4106(gcm(aes))' 0x0000000000000000000000000000000000000000 128";
        self.has_kernel_esp = Host::new()?.sh(trial).is_ok();
        // `kernel-libipsec` wants an address of its own in each network that it offers, even to relay.
        for edge in 0..2 {
            let address = behind(edge).replace("0/24", "254/32");
            network.hub.host.sh(&format!("ip address add {address} dev site"))?;
        }
        self.start(&mut network.hub.host, &[0, 1], true, pinning)?;
        self.start(&mut network.edges[1].host, &[1], false, pinning)?;
        initiate(&network.edges[1].host)
    }

    fn start_edge(&mut self, network: &mut Network, pinning: &Pinning) -> Result<Trigger> {
        self.start(&mut network.edges[0].host, &[0], false, pinning)?;
        Ok(Box::new(|network| initiate(&network.edges[0].host)))
    }
}
