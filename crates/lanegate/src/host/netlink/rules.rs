//! Routing rules.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_DUMP};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleFlags, RuleMessage};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use serde::{Deserialize, Serialize};

use super::{Action, LOCAL_TABLE, MAIN_TABLE, Netlink, family};

const DEFAULT_TABLE: u32 = 253;

/// The rules that send all but the underlay's own packets to a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Rule {
    /// Packets without this mark go to the table of the same number.
    Unmarked(u32),
    /// Look up the main table, but ignore its default route (`suppress_prefixlength 0`).
    MainWithoutDefault,
    /// Look up the main table, default route included, for packets from this source address.
    MainFrom(IpAddr),
}

fn describe(is_v4: bool, rule: Rule) -> RuleMessage {
    let mut message = RuleMessage::default();
    (message.header.family, message.header.action) = (family(is_v4), RuleAction::ToTable);
    match rule {
        Rule::Unmarked(mark) => {
            message.header.flags = RuleFlags::Invert;
            message.attributes = vec![RuleAttribute::FwMark(mark), RuleAttribute::Table(mark)];
        }
        Rule::MainFrom(address) => {
            message.header.src_len = IpNet::from(address).prefix_len();
            message.attributes = vec![RuleAttribute::Table(MAIN_TABLE), RuleAttribute::Source(address)];
        }
        Rule::MainWithoutDefault => {
            message.attributes = vec![RuleAttribute::Table(MAIN_TABLE), RuleAttribute::SuppressPrefixLen(0)];
        }
    }
    message
}

impl Netlink {
    /// A rule may be there twice, once for each of two tunnels, and each removes one.
    pub fn rule(&mut self, action: Action, is_v4: bool, rule: Rule) -> io::Result<()> {
        let message = describe(is_v4, rule);
        match action {
            Action::Add => self.ask(Message::NewRule(message), NLM_F_CREATE, drop),
            Action::Remove => self.ask(Message::DelRule(message), 0, drop),
        }
    }

    /// The rules that XDP ports cannot mirror, such as those for other tables: whether each is IPv4, and its priority.
    pub fn foreign_rules(&mut self, mark: u32) -> io::Result<Vec<(bool, u32)>> {
        let mut found = Vec::new();
        self.ask(Message::GetRule(RuleMessage::default()), NLM_F_DUMP, |reply| {
            let Message::NewRule(RuleMessage { header, attributes, .. }) = reply else { return };
            let is_ours =
                header.flags.contains(RuleFlags::Invert) && attributes.contains(&RuleAttribute::Table(mark));
            let is_to = |table: &u32| attributes.contains(&RuleAttribute::Table(*table));
            let is_usual = header.action == RuleAction::ToTable
                && [LOCAL_TABLE, MAIN_TABLE, DEFAULT_TABLE].iter().any(is_to);
            let is_v4 = header.family == family(true);
            if !is_ours && !is_usual && (is_v4 || header.family == family(false)) {
                let priority =
                    |it: &RuleAttribute| if let RuleAttribute::Priority(it) = it { Some(*it) } else { None };
                found.push((is_v4, attributes.iter().find_map(priority).unwrap_or(0)));
            }
        })?;
        Ok(found)
    }

    pub fn has_ipv4_mark_rule(&mut self) -> io::Result<bool> {
        let (mut request, mut found) = (RuleMessage::default(), false);
        request.header.family = AddressFamily::Inet;
        self.ask(Message::GetRule(request), NLM_F_DUMP, |reply| {
            let Message::NewRule(rule) = reply else { return };
            found |= rule.attributes.iter().any(|it| matches!(it, RuleAttribute::FwMark(_)));
        })?;
        Ok(found)
    }

    pub fn has_rule(&mut self, is_v4: bool, rule: Rule) -> io::Result<bool> {
        let (wanted, mut found) = (describe(is_v4, rule), false);
        self.ask(Message::GetRule(RuleMessage::default()), NLM_F_DUMP, |reply| {
            let Message::NewRule(RuleMessage { header, attributes, .. }) = reply else { return };
            found |= (header.family, header.flags) == (wanted.header.family, wanted.header.flags)
                && wanted.attributes.iter().all(|it| attributes.contains(it));
        })?;
        Ok(found)
    }
}
