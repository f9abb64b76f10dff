//! Asks one name server for a name's addresses, from a socket with a firewall mark.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use lanegate_dataplane::deadline::Deadline;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, RCODE, TYPE};
use socket2::{Domain, Socket, Type};

/// How long one exchange may take. A lookup that fails is repeated, so a lost datagram needs no retry here.
const TIMEOUT: Duration = Duration::from_secs(2);
/// Without EDNS, a server sends no longer datagram (RFC 1035, section 4.2.1).
const MAX_DATAGRAM_LEN: usize = 512;

pub struct Server {
    pub address: SocketAddr,
    pub mark: u32,
    pub needs_tcp: bool,
}

#[derive(Debug, PartialEq)]
enum Reply {
    /// Empty if the name does not exist, or has no address of this IP version.
    Addresses(Vec<IpAddr>),
    Truncated,
    Failure(RCODE),
}

/// `None` if the bytes are no reply to `query`.
fn read_reply(bytes: &[u8], query: &Packet) -> Option<Reply> {
    let reply = Packet::parse(bytes).ok()?;
    let (asked, repeated) = (query.questions.first()?, reply.questions.first()?);
    let is_same_question = asked.qtype == repeated.qtype
        && asked.qname.to_string().eq_ignore_ascii_case(&repeated.qname.to_string());
    if reply.id() != query.id() || !reply.has_flags(PacketFlag::RESPONSE) || !is_same_question {
        return None;
    }
    // The server has followed any aliases, so each address in the answer is the name's.
    let addresses = reply.answers.iter().filter_map(|record| match &record.rdata {
        RData::A(it) => Some(Ipv4Addr::from(it.address).into()),
        RData::AAAA(it) => Some(Ipv6Addr::from(it.address).to_canonical()),
        _ => None,
    });
    Some(match reply.rcode() {
        _ if reply.has_flags(PacketFlag::TRUNCATION) => Reply::Truncated,
        RCODE::NoError | RCODE::NameError => Reply::Addresses(addresses.collect()),
        other => Reply::Failure(other),
    })
}

fn new_query(name: &str, kind: TYPE) -> Result<Packet<'_>> {
    let mut query = Packet::new_query(getrandom::u32()? as u16);
    query.set_flags(PacketFlag::RECURSION_DESIRED);
    query.questions.push(Question::new(Name::new(name)?, kind.into(), CLASS::IN.into(), false));
    Ok(query)
}

impl Server {
    /// The addresses of the server's own IP version come first, as the host is known to have that one.
    pub fn addresses(&self, name: &str) -> Result<Vec<IpAddr>> {
        let [first, second] =
            if self.address.is_ipv4() { [TYPE::A, TYPE::AAAA] } else { [TYPE::AAAA, TYPE::A] };
        let mut found = self.ask(name, first)?;
        // Some servers fail on the other version, which must not cost us the addresses that we have.
        match self.ask(name, second) {
            Ok(more) => found.extend(more),
            Err(error) if found.is_empty() => return Err(error),
            Err(_) => {}
        }
        Ok(found)
    }

    fn ask(&self, name: &str, kind: TYPE) -> Result<Vec<IpAddr>> {
        let query = new_query(name, kind)?;
        let reply = match (!self.needs_tcp).then(|| self.over_udp(&query)).transpose()? {
            Some(Reply::Truncated) | None => self.over_tcp(&query)?,
            Some(reply) => reply,
        };
        match reply {
            Reply::Addresses(found) => Ok(found),
            Reply::Truncated => bail!("its answer is cut short"),
            Reply::Failure(code) => bail!("it answers {code:?}"),
        }
    }

    /// Each query has a socket of its own, so its source port is random, and only the server's packets reach it.
    fn connect(&self, kind: Type) -> io::Result<Socket> {
        let socket = Socket::new(Domain::for_address(self.address), kind, None)?;
        socket.set_mark(self.mark)?;
        socket.connect_timeout(&self.address.into(), TIMEOUT).map(|()| socket)
    }

    fn over_udp(&self, query: &Packet) -> Result<Reply> {
        let socket = self.connect(Type::DGRAM)?;
        let mut socket = Deadline::new(&socket, Instant::now() + TIMEOUT);
        socket.write_all(&query.build_bytes_vec()?)?;
        let mut bytes = [0; MAX_DATAGRAM_LEN];
        loop {
            let len = socket.read(&mut bytes)?;
            if let Some(reply) = read_reply(&bytes[..len], query) {
                return Ok(reply);
            }
        }
    }

    fn over_tcp(&self, query: &Packet) -> Result<Reply> {
        let (socket, message) = (self.connect(Type::STREAM)?, query.build_bytes_vec()?);
        let mut stream = Deadline::new(&socket, Instant::now() + TIMEOUT);
        stream.write_all(&[&(message.len() as u16).to_be_bytes()[..], &message].concat())?;
        let mut len = [0; 2];
        stream.read_exact(&mut len)?;
        let mut bytes = vec![0; u16::from_be_bytes(len).into()];
        stream.read_exact(&mut bytes)?;
        read_reply(&bytes, query).context("its answer is damaged")
    }
}

#[cfg(test)]
mod tests {
    use simple_dns::ResourceRecord;
    use simple_dns::rdata::CNAME;

    use super::*;

    fn answer(query: &Packet) -> Vec<u8> {
        let (mut reply, target) = (query.clone().into_reply(), Name::new("host.example").unwrap());
        let alias = RData::CNAME(CNAME(target.clone()));
        reply.answers.push(ResourceRecord::new(query.questions[0].qname.clone(), CLASS::IN, 1, alias));
        reply.answers.push(ResourceRecord::new(
            target,
            CLASS::IN,
            1,
            RData::A(Ipv4Addr::new(192, 0, 2, 7).into()),
        ));
        reply.build_bytes_vec_compressed().unwrap()
    }

    #[test]
    fn only_the_reply_to_our_question_counts() {
        let query = new_query("vpn.example", TYPE::A).unwrap();
        assert_eq!(read_reply(&answer(&query), &query), Some(Reply::Addresses(vec![[192, 0, 2, 7].into()])));
        assert_eq!(read_reply(&query.build_bytes_vec().unwrap(), &query), None);
        for (name, kind, id_change) in
            [("vpn.example", TYPE::A, 1), ("a.example", TYPE::A, 0), ("vpn.example", TYPE::AAAA, 0)]
        {
            let mut other = new_query(name, kind).unwrap();
            other.set_id(query.id() ^ id_change);
            assert_eq!(read_reply(&answer(&other), &query), None);
        }
    }

    #[test]
    fn a_damaged_reply_gives_no_more_addresses_than_it_has_records() {
        let (query, mut random) = (new_query("vpn.example", TYPE::A).unwrap(), fastrand::Rng::with_seed(1));
        let whole = answer(&query);
        for _ in 0..20_000 {
            let mut bytes = whole.clone();
            for _ in 0..3 {
                bytes[random.usize(2..whole.len())] = random.u8(..) >> random.u8(..4);
            }
            if let Some(Reply::Addresses(found)) = read_reply(&bytes, &query) {
                assert!(found.len() <= 2);
            }
        }
        assert!((0..whole.len()).all(|len| read_reply(&whole[..len], &query).is_none()));
    }
}
