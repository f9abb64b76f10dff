//! ESP between two ends, with the test as the wire.

mod end;
mod keys;
mod link;
mod policy;
mod scapy;
