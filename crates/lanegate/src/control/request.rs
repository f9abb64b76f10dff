//! The wire format of the control socket's requests and replies. A newer command controls an older gateway, so no part
//! of it may change its meaning. In Lanegate's own requests, each value is hex-encoded.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::io::{self, BufRead, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use lanegate_wireguard::PublicKey;
use rustix::io::Errno;

use crate::audit::User;
use crate::config::MAX_PEERS;
use crate::resolve::Scopes;
use crate::wireguard::model::Update;
use crate::wireguard::uapi::{Lines, read_set};

const MAX_FIELDS: usize = 16;

/// A request that concerns the file or the host. The supervisor does one of these at a time.
#[derive(Debug, PartialEq)]
pub enum Task {
    Down,
    Reload,
    /// Reload one peer only, if this is the gateway's file.
    ReloadPeer(PublicKey, PathBuf),
    /// The same for many peers. Release 0.1.0 lacks it.
    ReloadPeers(HashSet<PublicKey>, PathBuf),
    /// Restart as the program at this path.
    Restart(PathBuf),
    /// Hand over to the program at this path.
    Upgrade(PathBuf),
    Drain,
    Resume,
}

/// Our own requests. Each ends its connection.
#[derive(Debug, PartialEq)]
pub enum Request {
    Task(Task),
    /// For the peers with this name or public key, or for all. JSON follows the reply.
    Status(Option<String>),
    /// Fails unless this is the gateway's file. A JSON list of the keys of `[Peer]` that it knows follows the reply.
    PeerKeys(PathBuf),
    /// For the peers with this name or public key, or for all. Lines of JSON follow the reply.
    Flows(Option<String>),
    /// pcapng follows the reply.
    Capture(CaptureOptions),
}

#[derive(Clone, Debug, PartialEq)]
pub struct CaptureOptions {
    /// A name or a public key.
    pub peer: Option<String>,
    pub only_drops: bool,
    pub count: Option<u64>,
}

pub enum Incoming {
    Get,
    Set(Result<Box<Update>, Errno>),
    Own(Request),
}

impl Incoming {
    /// Reads what follows the first line. `None` if the request or any of its fields is unknown.
    pub fn read(first: &str, lines: &mut Lines<impl BufRead>, scopes: &Scopes) -> io::Result<Option<Self>> {
        Ok(match first {
            "get=1" => lines.next()?.is_none().then_some(Self::Get),
            "set=1" => Some(Self::Set(read_set(lines, scopes)?.map(Box::new))),
            "down=1" | "reload=1" | "reload_peer=1" | "restart=1" | "upgrade=1" | "status=1"
            | "capture=1" | "drain=1" | "resume=1" | "peer_keys=1" | "flows=1" => {
                read_fields(lines)?.and_then(|fields| Request::parse(first, fields)).map(Self::Own)
            }
            "reload_peers=1" => read_peers(lines)?.map(|task| Self::Own(Request::Task(task))),
            _ => None,
        })
    }
}

fn path(bytes: Vec<u8>) -> PathBuf {
    OsString::from_vec(bytes).into()
}

/// The file comes first, and then a line for each peer. A new key is listed with the one that it replaces.
fn read_peers(lines: &mut Lines<impl BufRead>) -> io::Result<Option<Task>> {
    let value = |line: &str, key: &str| hex::decode(line.strip_prefix(key)?).ok();
    let Some(file) = lines.next()?.and_then(|line| value(line, "file=")) else { return Ok(None) };
    let mut keys = HashSet::new();
    while let Some(line) = lines.next()? {
        match value(line, "public_key=").and_then(|bytes| bytes.try_into().ok()) {
            Some(key) if keys.len() < 2 * MAX_PEERS => keys.insert(PublicKey(key)),
            _ => return Ok(None),
        };
    }
    Ok(Some(Task::ReloadPeers(keys, path(file))))
}

type Fields = HashMap<String, Vec<u8>>;

fn read_fields(lines: &mut Lines<impl BufRead>) -> io::Result<Option<Fields>> {
    let mut fields = Fields::new();
    for _ in 0..MAX_FIELDS {
        let Some(line) = lines.next()? else { return Ok(Some(fields)) };
        match line.split_once('=').map(|(key, value)| (key, hex::decode(value))) {
            Some((key, Ok(value))) => fields.insert(key.to_owned(), value),
            _ => break,
        };
    }
    Ok(None)
}

impl Request {
    fn parse(first: &str, mut fields: Fields) -> Option<Self> {
        let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
        let request = match first {
            "down=1" => Self::Task(Task::Down),
            "reload=1" => Self::Task(Task::Reload),
            "drain=1" => Self::Task(Task::Drain),
            "resume=1" => Self::Task(Task::Resume),
            "reload_peer=1" => {
                let key = PublicKey(fields.remove("public_key")?.try_into().ok()?);
                Self::Task(Task::ReloadPeer(key, path(fields.remove("file")?)))
            }
            "restart=1" => Self::Task(Task::Restart(path(fields.remove("program")?))),
            "upgrade=1" => Self::Task(Task::Upgrade(path(fields.remove("program")?))),
            "status=1" => Self::Status(fields.remove("peer").map(text)),
            "peer_keys=1" => Self::PeerKeys(path(fields.remove("file")?)),
            "flows=1" => Self::Flows(fields.remove("peer").map(text)),
            "capture=1" => Self::Capture(CaptureOptions {
                peer: fields.remove("peer").map(text),
                only_drops: fields.remove("drops").is_some(),
                count: fields.remove("count").map(|count| text(count).parse()).transpose().ok()?,
            }),
            _ => return None,
        };
        fields.is_empty().then_some(request)
    }

    /// The request as it is sent, without the empty line that ends it.
    pub fn text(&self) -> String {
        let field = |key: &str, value: &[u8]| format!("{key}={}\n", hex::encode(value));
        let optional =
            |key: &str, value: Option<String>| value.map_or(String::new(), |it| field(key, it.as_bytes()));
        match self {
            Self::Task(Task::Down) => "down=1\n".into(),
            Self::Task(Task::Reload) => "reload=1\n".into(),
            Self::Task(Task::Drain) => "drain=1\n".into(),
            Self::Task(Task::Resume) => "resume=1\n".into(),
            Self::Task(Task::ReloadPeer(key, file)) => {
                let file = field("file", file.as_os_str().as_bytes());
                format!("reload_peer=1\n{}{file}", field("public_key", &key.0))
            }
            Self::Task(Task::ReloadPeers(keys, file)) => {
                let keys: String = keys.iter().map(|key| field("public_key", &key.0)).collect();
                format!("reload_peers=1\n{}{keys}", field("file", file.as_os_str().as_bytes()))
            }
            Self::PeerKeys(file) => format!("peer_keys=1\n{}", field("file", file.as_os_str().as_bytes())),
            Self::Flows(peer) => format!("flows=1\n{}", optional("peer", peer.clone())),
            Self::Task(Task::Restart(path)) => {
                format!("restart=1\n{}", field("program", path.as_os_str().as_bytes()))
            }
            Self::Task(Task::Upgrade(path)) => {
                format!("upgrade=1\n{}", field("program", path.as_os_str().as_bytes()))
            }
            Self::Status(peer) => format!("status=1\n{}", optional("peer", peer.clone())),
            Self::Capture(CaptureOptions { peer, only_drops, count }) => format!(
                "capture=1\n{}{}{}",
                optional("peer", peer.clone()),
                optional("drops", only_drops.then(String::new)),
                optional("count", count.map(|count| count.to_string()))
            ),
        }
    }
}

/// Answers one of our own requests. Write errors are ignored: the work stands even if the client has left.
pub struct Responder {
    pub stream: UnixStream,
    /// Text for the client to print, such as a hook's output. It goes out before the result.
    pub notes: Vec<String>,
    /// Who has asked, if the audit log may need that.
    pub user: Option<User>,
}

impl Responder {
    pub fn new(stream: impl Into<UnixStream>) -> Self {
        Self { stream: stream.into(), notes: Vec::new(), user: None }
    }

    pub fn flush_notes(&mut self) {
        let lines = self.notes.iter().flat_map(|note| note.lines()).map(|line| format!("note={line}\n"));
        let _ = self.stream.write_all(lines.collect::<String>().as_bytes());
        self.notes.clear();
    }

    pub fn refuse(mut self, errno: Errno, error: &str) {
        self.flush_notes();
        let error: String = error.lines().map(|line| format!("error={line}\n")).collect();
        let _ = write!(self.stream, "{error}errno={}\n\n", -errno.raw_os_error());
    }

    /// Sends `outcome`, with `errno` if it is an error, and passes it on.
    pub fn report<T>(mut self, errno: Errno, outcome: anyhow::Result<T>) -> anyhow::Result<T> {
        self.flush_notes();
        match &outcome {
            Ok(_) => _ = self.stream.write_all(b"errno=0\n\n"),
            Err(error) => self.refuse(errno, &format!("{error:#}")),
        }
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Option<Request> {
        let (first, rest) = text.split_once('\n').unwrap();
        match Incoming::read(first, &mut Lines::new(rest.as_bytes()), &Scopes::default()).unwrap()? {
            Incoming::Own(request) => Some(request),
            _ => None,
        }
    }

    #[test]
    fn requests_keep_their_released_form() {
        let options = CaptureOptions { peer: Some("a\n".into()), only_drops: true, count: Some(12) };
        let reload_peer = format!("reload_peer=1\npublic_key={}\nfile=2f61\n", "07".repeat(32));
        let reload_peers = format!("reload_peers=1\nfile=2f61\npublic_key={}\n", "07".repeat(32));
        for (request, text) in [
            (Request::Task(Task::Down), "down=1\n"),
            (Request::Task(Task::Reload), "reload=1\n"),
            (Request::Task(Task::ReloadPeer(PublicKey([7; 32]), "/a".into())), &reload_peer),
            (Request::Task(Task::ReloadPeers([PublicKey([7; 32])].into(), "/a".into())), &reload_peers),
            (Request::PeerKeys("/a".into()), "peer_keys=1\nfile=2f61\n"),
            (Request::Flows(Some("a".into())), "flows=1\npeer=61\n"),
            (Request::Task(Task::Restart("/a".into())), "restart=1\nprogram=2f61\n"),
            (Request::Task(Task::Upgrade("/a".into())), "upgrade=1\nprogram=2f61\n"),
            (Request::Task(Task::Drain), "drain=1\n"),
            (Request::Task(Task::Resume), "resume=1\n"),
            (Request::Status(None), "status=1\n"),
            (Request::Status(Some("a".into())), "status=1\npeer=61\n"),
            (Request::Capture(options), "capture=1\npeer=610a\ndrops=\ncount=3132\n"),
        ] {
            assert_eq!(request.text(), text);
            assert_eq!(read(text), Some(request));
        }
    }

    #[test]
    fn a_request_is_not_half_understood() {
        for text in [
            "down=1\nforce=31\n",
            "restart=1\n",
            "reload_peers=1\nfile=2f61\npublic_key=07\n",
            "capture=1\ncount=78\n",
            "status=1\npeer=xyz\n",
            "status=2\n",
        ] {
            assert_eq!(read(text), None, "{text}");
        }
    }
}
