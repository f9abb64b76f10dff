//! Routing rules.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_DUMP, NLM_F_ECHO, NLM_F_EXCL};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::route::RouteProtocol;
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleFlags, RuleMessage};
use serde::{Deserialize, Serialize};

use super::{MAIN_TABLE, Netlink, family};

/// The rules that send all but the underlay's own packets to a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Rule {
    /// Packets without this mark go to the table of the same number.
    Unmarked(u32),
    /// Look up the main table, but ignore its default route (`suppress_prefixlength 0`).
    MainWithoutDefault,
    /// Look up the main table, default route included, for packets from this source address.
    MainFrom(IpAddr),
    /// As `Unmarked`, but only the table's unreachable route counts, which is reached while the link is down or gone.
    UnmarkedIfRefused(u32),
}

/// One of the host's rules. The journal stores these, so the fields must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RuleInfo {
    pub is_v4: bool,
    pub priority: u32,
    pub table: u32,
    /// `None` unless the rule has the form of one of ours. It may still be another gateway's.
    pub form: Option<Rule>,
}

impl RuleInfo {
    pub fn is(&self, is_v4: bool, rule: Rule) -> bool {
        (self.is_v4, self.form) == (is_v4, Some(rule))
    }
}

fn describe(is_v4: bool, rule: Rule) -> RuleMessage {
    let mut message = RuleMessage::default();
    (message.header.family, message.header.action) = (family(is_v4), RuleAction::ToTable);
    match rule {
        Rule::Unmarked(mark) => {
            message.header.flags = RuleFlags::Invert;
            message.attributes = vec![RuleAttribute::FwMark(mark), RuleAttribute::Table(mark)];
        }
        // The kernel suppresses the default route into the link, but never an unreachable one.
        Rule::UnmarkedIfRefused(mark) => {
            message = describe(is_v4, Rule::Unmarked(mark));
            message.attributes.push(RuleAttribute::SuppressPrefixLen(0));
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

fn read(RuleMessage { header, attributes, .. }: &RuleMessage) -> Option<RuleInfo> {
    use RuleAttribute::*;
    let is_v4 = [true, false].into_iter().find(|is_v4| header.family == family(*is_v4))?;
    let (mut priority, mut table, mut selectors) = (0, 0, Vec::new());
    for attribute in attributes {
        match attribute {
            Priority(it) => priority = *it,
            Table(it) => table = *it,
            // The kernel lists these even if they select nothing.
            Protocol(_) | FwMask(u32::MAX) | SuppressPrefixLen(u32::MAX) => {}
            selector => selectors.push(selector),
        }
    }
    let form = match (&selectors[..], header.flags.contains(RuleFlags::Invert), table) {
        ([FwMark(mark)], true, _) if *mark == table => Some(Rule::Unmarked(table)),
        ([SuppressPrefixLen(0), FwMark(mark)], true, _) if *mark == table => {
            Some(Rule::UnmarkedIfRefused(table))
        }
        ([SuppressPrefixLen(0)], false, MAIN_TABLE) => Some(Rule::MainWithoutDefault),
        ([Source(address)], false, MAIN_TABLE) if header.src_len == IpNet::from(*address).prefix_len() => {
            Some(Rule::MainFrom(*address))
        }
        _ => None,
    };
    Some(RuleInfo { is_v4, priority, table, form })
}

impl Netlink {
    /// Without a `priority`, the rule goes ahead of all others but the kernel's own. With one, it must be new.
    pub fn add_rule(&mut self, is_v4: bool, rule: Rule, priority: Option<u32>) -> io::Result<RuleInfo> {
        let (mut message, mut added) = (describe(is_v4, rule), None);
        message.attributes.extend(priority.map(RuleAttribute::Priority));
        // systemd-networkd deletes every rule that it does not know, except those of this protocol.
        message.attributes.push(RuleAttribute::Protocol(RouteProtocol::Kernel));
        let flags = NLM_F_CREATE | NLM_F_ECHO | priority.map_or(0, |_| NLM_F_EXCL);
        self.ask(Message::NewRule(message), flags, |reply| {
            let Message::NewRule(rule) = reply else { return };
            added = read(&rule);
        })?;
        added.ok_or_else(|| io::Error::other("the kernel's answer is unreadable"))
    }

    /// Two gateways may each have a rule of one form. The `priority` tells ours from the other's.
    pub fn remove_rule(&mut self, is_v4: bool, rule: Rule, priority: Option<u32>) -> io::Result<()> {
        let mut message = describe(is_v4, rule);
        message.attributes.extend(priority.map(RuleAttribute::Priority));
        self.ask(Message::DelRule(message), 0, drop)
    }

    /// Removes those of the `unwanted` rules that the host still has, whatever their form.
    pub fn remove_rules(&mut self, unwanted: &[RuleInfo]) -> io::Result<()> {
        let mut listed = self.list_rules()?.into_iter().filter(|(rule, _)| unwanted.contains(rule));
        listed.try_for_each(|(_, message)| self.ask(Message::DelRule(message), 0, drop))
    }

    fn list_rules(&mut self) -> io::Result<Vec<(RuleInfo, RuleMessage)>> {
        let mut found = Vec::new();
        self.ask(Message::GetRule(RuleMessage::default()), NLM_F_DUMP, |reply| {
            let Message::NewRule(message) = reply else { return };
            found.extend(read(&message).map(|rule| (rule, message)));
        })?;
        Ok(found)
    }

    pub fn rules(&mut self) -> io::Result<Vec<RuleInfo>> {
        Ok(self.list_rules()?.into_iter().map(|(rule, _)| rule).collect())
    }

    /// Whether any IPv4 rule but the `ignored` ones looks at a packet's mark.
    pub fn has_ipv4_mark_rule(&mut self, ignored: &[RuleInfo]) -> io::Result<bool> {
        let has_mark = |it: &RuleAttribute| matches!(it, RuleAttribute::FwMark(_));
        let mut rules =
            self.list_rules()?.into_iter().filter(|(rule, _)| rule.is_v4 && !ignored.contains(rule));
        Ok(rules.any(|(_, message)| message.attributes.iter().any(has_mark)))
    }
}
