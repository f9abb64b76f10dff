//! A scrape gets the same verdict however it is cut into reads, and the page only if it asks for it.

use lanegate::fuzzing::HttpRequest;

use crate::support::choices::Choices;

const PAGE: &str = "lanegate_up 1\n";

pub fn run(choices: &mut Choices) {
    let method = choices.pick(&["GET", "HEAD", "POST", "get"]);
    let path = choices.pick(&["/metrics", "/", "/metrics?a=b", "/metrics/", "/../metrics", "*"]);
    let headers = "Accept: text/plain\r\n".repeat(choices.pick(&[0, 1, 64, 65]));
    let text = format!("{method} {path} HTTP/1.{}\r\n{headers}\r\n", choices.below(2));
    let mut bytes = text.replace("\r\n", choices.pick(&["\r\n", "\n"])).into_bytes();
    match choices.below(4) {
        0 => assert!(HttpRequest::parse(&bytes).is_some(), "a whole request gets no answer"),
        1 => bytes = choices.bytes(255).to_vec(),
        _ => choices.damage(&mut bytes),
    }

    let request = HttpRequest::parse(&bytes);
    for _ in 0..4 {
        let early = HttpRequest::parse(&bytes[..choices.below(bytes.len())]);
        assert!(early.is_none() || early == request, "{early:?} became {request:?}");
    }
    let Some(request) = request else { return };
    let (head, body) = request.reply(|| Some(PAGE.into()));
    assert_eq!(head.find("\r\n\r\n"), Some(head.len() - 4));
    let start = bytes.trim_ascii_start();
    assert!(start.starts_with(b"HEAD ") || head.contains(&format!("Content-Length: {}\r\n", body.len())));
    let asks = ["GET / ", "GET /?", "GET /metrics ", "GET /metrics?"]
        .iter()
        .any(|it| start.starts_with(it.as_bytes()));
    assert_eq!(&*body, if asks && request != HttpRequest::Malformed { PAGE } else { "" });
}
