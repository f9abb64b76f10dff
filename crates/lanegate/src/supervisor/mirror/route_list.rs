//! Edits the routes of one prefix as the kernel does. An edit that is repeated changes nothing more, because the
//! notifications that arrive during a dump are applied to a result that may already contain them.

use crate::host::netlink::routing_messages::{Edit, Hop, Route, Target};

/// Whether the kernel takes the two for one route. It changes an IPv6 route's other attributes in place.
fn is_same(one: &Route, other: &Route, is_v4: bool) -> bool {
    let identity = |hop: &Hop| (hop.link, hop.gateway, hop.encapsulation, is_v4.then_some(hop.weight));
    let has_same_target = match (&one.target, &other.target) {
        (Target::Hops(one), Target::Hops(other)) => one.iter().map(identity).eq(other.iter().map(identity)),
        (one, other) => one == other,
    };
    has_same_target
        && (one.key, one.details, one.preferred_source) == (other.key, other.details, other.preferred_source)
}

/// Keeps `routes` sorted by key, and those of one key in the kernel's order.
pub fn apply(routes: &mut Vec<Route>, edit: Edit, route: &Route, is_v4: bool) {
    match &route.target {
        // An IPv6 message with several next hops is about as many routes.
        Target::Hops(hops) if !is_v4 && hops.len() > 1 => {
            for (position, hop) in hops.iter().enumerate() {
                let edit = if position == 0 || edit == Edit::Remove { edit } else { Edit::Append };
                apply_one(routes, edit, &Route { target: Target::Hops(vec![*hop]), ..route.clone() }, is_v4);
            }
        }
        _ => apply_one(routes, edit, route, is_v4),
    }
}

fn apply_one(routes: &mut Vec<Route>, edit: Edit, route: &Route, is_v4: bool) {
    let start = routes.partition_point(|it| it.key < route.key);
    let end = routes.partition_point(|it| it.key <= route.key);
    let find = |is_wanted: &dyn Fn(&Route) -> bool| (start..end).find(|at| is_wanted(&routes[*at]));
    let same = find(&|it| is_same(it, route, is_v4));
    match (edit, same) {
        (Edit::Remove, Some(at)) => drop(routes.remove(at)),
        (Edit::Remove, None) => {}
        (Edit::Create, _) => drop(routes.splice(start..end, [route.clone()])),
        // An IPv6 route replaces one of its own sort if there is one, and with that one go its siblings.
        (Edit::Replace, _) if start < end && (same.is_none() || route.can_have_siblings) => {
            let at = find(&|it| it.can_have_siblings == route.can_have_siblings).unwrap_or(start);
            if std::mem::replace(&mut routes[at], route.clone()).can_have_siblings {
                routes.extract_if(at + 1..end, |it| it.can_have_siblings).for_each(drop);
            }
        }
        // When a nexthop object changes, the kernel announces each of its routes as a replacement for itself.
        (_, Some(at)) => routes[at] = route.clone(),
        (Edit::Prepend, None) if is_v4 => routes.insert(start, route.clone()),
        (_, None) => routes.insert(end, route.clone()),
    }
}
