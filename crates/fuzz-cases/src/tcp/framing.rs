//! Fuzzes the TCP framing: the same datagrams must come out however the stream is divided into reads.

use lanegate_packet::Path;
use lanegate_packet::tunnel::Context;
use lanegate_ports::tcp::framing::Deframer;

use crate::support::choices::Choices;
use crate::support::take_drops;

const MIN_DATAGRAM_LEN: usize = 16;

pub fn run(choices: &mut Choices, context: &mut Context) {
    let mut stream = Vec::new();
    for _ in 0..choices.below(12) {
        let len = choices.len_like(&[0, MIN_DATAGRAM_LEN, 256, 1452, 65_533]);
        stream.extend([&(len as u16).to_be_bytes()[..], &choices.filler(len)].concat());
    }
    stream.extend(choices.bytes(64));

    let mut expected: Vec<&[u8]> = Vec::new();
    let mut rest = stream.as_slice();
    while let Some((prefix, after)) = rest.split_first_chunk()
        && let Some((datagram, after)) = after.split_at_checked(u16::from_be_bytes(*prefix).into())
    {
        expected.push(datagram);
        rest = after;
    }

    let mut deframer = Deframer::default();
    let mut datagrams = Vec::new();
    let mut rest = stream.as_slice();
    let path = Path::to(([192, 0, 2, 2], 5000).into());
    choices.steps(200, |choices| {
        let len = choices.len_like(&[0, 1, 1452, 65_535]).min(rest.len());
        deframer.feed(rest.split_off(..len).unwrap(), path, &mut datagrams, context);
    });
    deframer.feed(rest, path, &mut datagrams, context);
    assert_eq!(datagrams.len() + take_drops(context), expected.len());
    expected.retain(|datagram| datagram.len() >= MIN_DATAGRAM_LEN);
    assert!(datagrams.iter().map(|it| &*it.frame).eq(expected));
}
