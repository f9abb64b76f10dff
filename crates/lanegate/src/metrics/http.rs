//! As much of HTTP as a scrape needs: one request on each connection.

use std::sync::Arc;

pub const MAX_REQUEST_LEN: usize = 8 << 10;
const MAX_HEADERS: usize = 64;

#[derive(Debug, PartialEq)]
pub enum Request {
    Metrics { with_body: bool },
    OtherPath,
    OtherMethod,
    Malformed,
}

impl Request {
    /// `None` until the request's head is complete.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        let Ok(progress) = request.parse(bytes) else { return Some(Self::Malformed) };
        let path = request.path.and_then(|path| path.split('?').next());
        progress.is_complete().then(|| match (request.method, path) {
            (Some(method @ ("GET" | "HEAD")), Some("/metrics" | "/")) => {
                Self::Metrics { with_body: method == "GET" }
            }
            (Some("GET" | "HEAD"), _) => Self::OtherPath,
            _ => Self::OtherMethod,
        })
    }

    /// Returns the reply's head and body. `page` is called only if the request asks for the metrics.
    pub fn reply(&self, page: impl FnOnce() -> Option<Arc<str>>) -> (String, Arc<str>) {
        let (status, body) = match self {
            Self::Metrics { .. } => {
                page().map_or(("503 Service Unavailable", "".into()), |page| ("200 OK", page))
            }
            Self::OtherPath => ("404 Not Found", "".into()),
            Self::OtherMethod => ("405 Method Not Allowed", "".into()),
            Self::Malformed => ("400 Bad Request", "".into()),
        };
        let head = format!(
            "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: {}\r\n\
             Allow: GET, HEAD\r\nX-Content-Type-Options: nosniff\r\nConnection: close\r\n\r\n",
            body.len()
        );
        (head, if *self == (Self::Metrics { with_body: false }) { "".into() } else { body })
    }
}
