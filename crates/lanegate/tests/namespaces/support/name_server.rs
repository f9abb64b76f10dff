//! A mock name server, and a gateway whose resolver files are the lab's own.

use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, RCODE, ResourceRecord, TYPE};

use crate::support::lab::Host;

/// The one name that the server knows.
pub const NAME: &str = "remote.test";
const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub struct Zone {
    pub address: Ipv4Addr,
    /// Answers over UDP only say that they are truncated.
    pub needs_tcp: bool,
    /// Each query's source address and name.
    pub queries: Vec<(IpAddr, String)>,
}

impl Zone {
    fn answer(&mut self, query: &[u8], source: IpAddr, is_udp: bool) -> Vec<u8> {
        let mut reply = Packet::parse(query).unwrap().into_reply();
        let question = reply.questions[0].clone();
        self.queries.push((source, question.qname.to_string()));
        reply.set_flags(PacketFlag::RECURSION_AVAILABLE);
        if self.needs_tcp && is_udp {
            reply.set_flags(PacketFlag::TRUNCATION);
        } else if question.qname.to_string() != NAME {
            *reply.rcode_mut() = RCODE::NameError;
        } else if question.qtype == TYPE::A.into() {
            reply.answers.push(ResourceRecord::new(
                question.qname,
                CLASS::IN,
                0,
                RData::A(self.address.into()),
            ));
        }
        reply.build_bytes_vec().unwrap()
    }
}

/// Serves UDP and TCP until it is dropped.
pub struct NameServer(pub Arc<Mutex<Zone>>);

fn repeat_while_served(zone: Weak<Mutex<Zone>>, step: impl Fn(&Mutex<Zone>) -> Option<()> + Send + 'static) {
    std::thread::spawn(move || {
        while let Some(zone) = zone.upgrade() {
            step(&zone);
        }
    });
}

impl NameServer {
    /// Listens on `own` in `host`, and says that [`NAME`] has `address`.
    pub fn start(host: &Host, own: &str, address: &str) -> Self {
        let zone = Zone { address: address.parse().unwrap(), needs_tcp: false, queries: Vec::new() };
        let (zone, own) = (Arc::new(Mutex::new(zone)), format!("{own}:53"));
        let (socket, listener) = (host.udp(&own), host.listen(&own));
        socket.set_read_timeout(Some(POLL_INTERVAL)).unwrap();
        socket2::SockRef::from(&listener).set_read_timeout(Some(POLL_INTERVAL)).unwrap();
        repeat_while_served(Arc::downgrade(&zone), move |zone| {
            let mut query = [0; 512];
            let (len, source) = socket.recv_from(&mut query).ok()?;
            let reply = zone.lock().unwrap().answer(&query[..len], source.ip(), true);
            socket.send_to(&reply, source).ok().map(drop)
        });
        repeat_while_served(Arc::downgrade(&zone), move |zone| {
            let (mut stream, source) = listener.accept().ok()?;
            stream.set_read_timeout(Some(Duration::from_secs(2))).ok()?;
            let mut len = [0; 2];
            stream.read_exact(&mut len).ok()?;
            let mut query = vec![0; u16::from_be_bytes(len).into()];
            stream.read_exact(&mut query).ok()?;
            let reply = zone.lock().unwrap().answer(&query, source.ip(), false);
            stream.write_all(&[&(reply.len() as u16).to_be_bytes()[..], &reply].concat()).ok()
        });
        Self(zone)
    }

    /// The names that `source` has asked for, each once.
    pub fn asked_by(&self, source: &str) -> Vec<String> {
        let zone = self.0.lock().unwrap();
        let names =
            zone.queries.iter().filter(|(it, _)| it.to_string() == source).map(|(_, name)| name.clone());
        names.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }
}

/// Wraps a command so that its only resolver files are the lab's `resolv.conf`, `hosts` and `nsswitch.conf`, and the
/// lab's folder `run` in place of `/run`, by mounts that no other process sees. The control sockets stay shared.
pub fn with_own_resolver(command: &str) -> String {
    format!(
        "echo 'hosts: files dns' > nsswitch.conf; touch hosts; mkdir -p run/wireguard /run/wireguard
         unshare --mount bash -ec 'for file in resolv.conf hosts nsswitch.conf; do mount -n --bind $file /etc/$file; done
                                   mount -n --bind /run/wireguard run/wireguard; mount -n --rbind run /run; {command}'"
    )
}
