//! IPsec. This machine's kernel may have no ESP, so all that needs an SA runs in guests.

mod cloud;
mod crashes;
mod interop;
mod long_run;
mod network;
mod rules;
mod wiretap;
mod without_sas;
