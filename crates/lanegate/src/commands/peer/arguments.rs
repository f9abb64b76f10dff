//! The arguments of `lanegate peer`.

use std::net::IpAddr;
use std::num::NonZeroU64;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};
use ipnet::IpNet;
use lanegate_wireguard::PublicKey;

use crate::config::values::{self, Parsed};
use crate::config::{Expiry, nat_and_policy};

#[derive(Subcommand)]
pub enum Command {
    /// List the file's peers, with their addresses, policy, end dates and state
    List(Call<Nothing>),
    /// Print a peer's client file again, without its private key
    Show(Call<Named>),
    /// Add a peer, and print its client file and a QR code of it
    Add(Call<Add>),
    /// Change a peer's policy, end date, name or client settings
    Set(Call<Set>),
    /// Give a peer new keys, and print its new client file. All else stays
    Rotate(Call<Rotate>),
    /// End a peer's connection, and refuse it until it is enabled
    Disable(Call<Named>),
    /// Let a disabled peer connect again
    Enable(Call<Named>),
    /// Remove a peer
    Remove(Call<Named>),
    /// Make many changes at once, all or none. Each line of standard input is a JSON list such as
    /// ["add", "carol", "--expires", "2027-01-08"]. Prints JSON
    Batch(Call<Nothing>),
}

#[derive(Args)]
pub struct Call<T: Args> {
    #[arg(value_name = "NAME|FILE")]
    pub target: PathBuf,
    #[command(flatten)]
    pub rest: T,
    /// Print one JSON object, also for a failure
    #[arg(long)]
    pub json: bool,
}

/// One change, which is also what a line of `batch` holds.
#[derive(Parser)]
#[command(no_binary_name = true, disable_help_flag = true, disable_help_subcommand = true)]
pub enum Operation {
    Add(Add),
    Set(Set),
    Rotate(Rotate),
    Disable(Named),
    Enable(Named),
    Remove(Named),
}

#[derive(Args)]
pub struct Nothing;

#[derive(Args)]
pub struct Named {
    /// The peer's name or public key
    #[arg(value_name = "PEER", required = true)]
    pub peers: Vec<String>,
}

#[derive(Args)]
pub struct Add {
    /// What to call the peer. Several need --json
    #[arg(value_name = "PEER", value_parser = values::name, required = true)]
    pub names: Vec<String>,
    /// The peer's address inside the tunnel [default: the first free one of each IP version]
    #[arg(long, value_name = "IP", value_delimiter = ',')]
    pub address: Vec<IpAddr>,
    #[command(flatten)]
    pub settings: Settings,
    #[command(flatten)]
    pub keys: NewKeys,
}

#[derive(Args)]
pub struct Set {
    #[command(flatten)]
    pub named: Named,
    /// A new name for the peer
    #[arg(long, value_parser = values::name)]
    pub name: Option<String>,
    #[command(flatten)]
    pub settings: Settings,
    /// Take a setting from the peer, so that the default applies
    #[arg(long, value_name = "SETTING", value_delimiter = ',')]
    pub clear: Vec<Setting>,
}

#[derive(Args)]
pub struct Rotate {
    #[command(flatten)]
    pub named: Named,
    #[command(flatten)]
    pub keys: NewKeys,
}

#[derive(Args)]
pub struct NewKeys {
    /// The peer has its own key pair; its file then lacks the PrivateKey line
    #[arg(long, value_name = "KEY")]
    pub public_key: Option<PublicKey>,
    /// Print no QR code
    #[arg(long)]
    pub no_qr: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Setting {
    Network,
    Permit,
    Deny,
    RateLimit,
    Expires,
    Route,
    Dns,
    Endpoint,
}

/// Each list that is given replaces the peer's whole list.
#[derive(Args, Default, PartialEq)]
pub struct Settings {
    /// A network behind the peer
    #[arg(long, value_name = "PREFIX", value_parser = values::prefix, value_delimiter = ',')]
    pub network: Vec<IpNet>,
    /// Where the peer may open connections to, such as '10.1.0.5 tcp 22'. All else is then refused. Give it once for
    /// each rule; together they replace the peer's earlier ones
    #[arg(long, value_name = "RULE", value_parser = rule)]
    pub permit: Vec<String>,
    /// Where the peer may not open connections to, in the same way
    #[arg(long, value_name = "RULE", value_parser = rule)]
    pub deny: Vec<String>,
    /// The peer's bandwidth in each direction, such as 20mbit
    #[arg(long, value_name = "RATE", value_parser = nat_and_policy::rate)]
    pub rate_limit: Option<NonZeroU64>,
    /// When the peer's access ends: with a date such as 2027-01-08, at its end in UTC; or at a time such as
    /// 2027-01-08T17:00:00+01:00
    #[arg(long, value_name = "DATE|TIME")]
    pub expires: Option<Expiry>,
    /// What the client sends into the tunnel [default: ClientRoutes; or everything with NAT, else the tunnel's subnets
    /// and those of inside ports]
    #[arg(long, value_name = "PREFIX", value_parser = values::prefix, value_delimiter = ',')]
    pub route: Vec<IpNet>,
    /// A name server or a search domain for the client [default: ClientDNS]
    #[arg(long, value_name = "IP|DOMAIN", value_parser = values::dns_item, value_delimiter = ',')]
    pub dns: Vec<String>,
    /// Where the client reaches the gateway [default: as given to `init`, or the host's address]
    #[arg(long, value_name = "HOST[:PORT]")]
    pub endpoint: Option<String>,
}

fn rule(text: &str) -> Parsed<String> {
    nat_and_policy::add_rules(&mut Vec::new(), text).map(|()| text.to_owned())
}
