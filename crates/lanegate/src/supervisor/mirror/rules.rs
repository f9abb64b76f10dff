//! Reduces the kernel's routing rules to those that can change where one kind of packet goes.

use std::collections::BTreeSet;

use lanegate_router::{MAIN_TABLE, Rejection, RoutingRule, RuleAction, Selectors};

use crate::host::netlink::routing_messages::KernelRule;

const MAIN_LOOKUP: RuleAction = RuleAction::Lookup { table: MAIN_TABLE, min_len: 0 };

/// What the kernel would know of each packet of a kind, besides its headers. For `uidrange`, the packets count as
/// root's.
pub struct PacketKind<'a> {
    pub input_link: &'a str,
    pub mark: u32,
}

fn for_all_packets(is_v4: bool, action: RuleAction) -> RoutingRule {
    RoutingRule { selectors: Selectors::all(is_v4), is_inverted: false, action }
}

impl PacketKind<'_> {
    /// `None` if the rule never decides on a packet of this kind.
    fn translate(&self, rule: &KernelRule, tables_in_use: &BTreeSet<u32>) -> Option<RoutingRule> {
        let RoutingRule { ref selectors, is_inverted, action } = rule.by_headers;
        if matches!(action, RuleAction::Lookup { table, .. } if table != MAIN_TABLE && !tables_in_use.contains(&table))
        {
            return None;
        }
        let selects_kind = (rule.mark ^ self.mark) & rule.mark_mask == 0
            && rule.input_link.as_ref().is_none_or(|name| name == self.input_link.as_bytes())
            && rule.users.contains(&0)
            && !rule.is_for_others;
        match (selects_kind, is_inverted) {
            (false, false) => None,
            (false, true) => Some(for_all_packets(selectors.is_v4(), action)),
            (true, true) if *selectors == Selectors::all(selectors.is_v4()) => None,
            (true, _) => Some(rule.by_headers.clone()),
        }
    }

    /// The rules for the router, or `None` if they come to a lookup in the main table. Those that the router cannot
    /// follow are also added to `unknown`.
    pub fn rules<'a>(
        &self,
        all: &'a [KernelRule],
        tables_in_use: &BTreeSet<u32>,
        unknown: &mut Vec<&'a KernelRule>,
    ) -> Option<Vec<RoutingRule>> {
        let (mut rules, mut is_plain) = (Vec::new(), true);
        for is_v4 in [true, false] {
            let of_version = || all.iter().filter(|rule| rule.by_headers.selectors.is_v4() == is_v4);
            let translated: Vec<_> =
                of_version().filter_map(|rule| Some((rule, self.translate(rule, tables_in_use)?))).collect();
            let plain = for_all_packets(is_v4, MAIN_LOOKUP);
            let is_main =
                |rule: &RoutingRule| matches!(rule.action, RuleAction::Lookup { table: MAIN_TABLE, .. });
            let has_only_main =
                translated.iter().all(|(_, it)| is_main(it)) && translated.iter().any(|(_, it)| *it == plain);
            // A kernel without policy routing lists no rules.
            if has_only_main || of_version().next().is_none() {
                rules.push(plain);
                continue;
            }
            is_plain = false;
            for (original, rule) in translated {
                let is_unknown =
                    rule.selectors.has_others || rule.action == RuleAction::Reject(Rejection::Unknown);
                unknown.extend(is_unknown.then_some(original));
                rules.push(rule);
            }
        }
        (!is_plain).then_some(rules)
    }
}
