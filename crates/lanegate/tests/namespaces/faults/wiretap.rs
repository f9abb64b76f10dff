//! Stands between a site's remote and its gateway, to get hold of real data messages.

use std::net::UdpSocket;

use crate::support::site::Site;
use crate::support::traffic::receive;

pub const GATEWAY: &str = "198.51.100.1:51820";
pub const TAP: &str = "198.51.100.2:7001";
const REMOTE: &str = "198.51.100.2:51821";
const KEEPALIVE_LEN: usize = 32;

pub struct Wiretap {
    tap: UdpSocket,
    speaker: UdpSocket,
    /// Receives the messages' plaintext, on the host behind the gateway.
    pub listener: UdpSocket,
}

impl Wiretap {
    pub fn new(site: &Site) -> Self {
        site.remote
            .sh(&format!("wg set {} peer {} endpoint {TAP}", site.remote_link, site.gateway_keys.public));
        let (tap, speaker) = (site.remote.udp(TAP), site.remote.udp("10.9.0.2:0"));
        Self { tap, speaker, listener: site.host.udp("10.1.0.2:7000") }
    }

    /// Has the remote send `data`, and withholds the message that holds it. Handshakes pass.
    pub fn intercept(&self, data: &[u8]) -> Vec<u8> {
        self.speaker.send_to(data, self.listener.local_addr().unwrap()).unwrap();
        loop {
            let (message, sender) = receive(&self.tap);
            if sender.to_string() == GATEWAY {
                self.tap.send_to(&message, REMOTE).unwrap();
            } else if message[0] == 4 && message.len() > KEEPALIVE_LEN {
                return message;
            } else {
                self.pass_on(&message);
            }
        }
    }

    pub fn pass_on(&self, message: &[u8]) {
        self.tap.send_to(message, GATEWAY).unwrap();
    }

    /// Sends `data` through the tunnel. It must be the next datagram that the listener receives.
    #[track_caller]
    pub fn assert_carries(&self, data: &[u8]) {
        self.pass_on(&self.intercept(data));
        assert_eq!(receive(&self.listener).0, data);
    }
}
