//! What the supervisor reads from its clients: requests on the control socket, and scrapes of the metrics.

mod http;
mod socket;

use crate::support::choices::Choices;

pub fn run(bytes: &[u8]) {
    let choices = &mut Choices(bytes);
    if choices.one_in(4) { http::run(choices) } else { socket::run(choices) }
}
