//! The attributes of a netlink message, read in place.

use netlink_packet_core::{NLA_HEADER_SIZE, NlasIterator};
use zerocopy::FromBytes;

#[derive(Clone, Copy)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    /// The value of the first attribute of this kind. A malformed attribute ends the search.
    pub fn bytes(self, kind: u16) -> Option<&'a [u8]> {
        let found = NlasIterator::new(self.0).map_while(Result::ok).find(|it| it.kind() == kind)?;
        found.into_inner().get(NLA_HEADER_SIZE..found.length().into())
    }

    pub fn get<T: FromBytes>(self, kind: u16) -> Option<T> {
        T::read_from_prefix(self.bytes(kind)?).ok().map(|(value, _)| value)
    }

    pub fn nested(self, kind: u16) -> Option<Self> {
        self.bytes(kind).map(Self)
    }
}
