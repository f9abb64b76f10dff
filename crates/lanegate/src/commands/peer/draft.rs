//! The file's peers while a command changes them. Nothing is written here.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use anyhow::{Context, Result};
use ipnet::IpNet;
use lanegate_router::{Policy, Rule};
use lanegate_wireguard::{PublicKey, SecretKey};

use super::addresses::{Addresses, Holder};
use super::arguments::{Add, NewKeys, Operation, Set, Setting, Settings};
use super::client_file::{self, public_endpoint};
use crate::commands::failure::ErrorWord;
use crate::commands::random_key;
use crate::config::edit::PeerEdit;
use crate::config::nat_and_policy::add_rules;
use crate::config::{Client, Config, Peer};

/// What goes into a client file that is yet to be printed.
pub struct NewClient {
    /// Unset if the peer has made its own key pair.
    pub private_key: SecretKey,
    pub wants_qr_code: bool,
}

pub struct Draft<'a> {
    config: &'a Config,
    own_key: Option<PublicKey>,
    /// The file's peers at their positions, and then the new ones. `None` once a peer is removed.
    peers: Vec<Option<Peer>>,
    by_name: HashMap<Box<str>, Vec<usize>>,
    by_key: HashMap<PublicKey, Holder>,
    addresses: Addresses,
    /// The positions of the peers that the command names.
    touched: BTreeMap<usize, Option<NewClient>>,
}

fn rules(lines: &[String]) -> Result<Vec<Rule>> {
    let mut rules = Vec::new();
    lines
        .iter()
        .try_for_each(|line| add_rules(&mut rules, line))
        .map_err(|error| ErrorWord::Usage.because(error))?;
    Ok(rules)
}

impl<'a> Draft<'a> {
    /// `running` has the keys and prefixes of the running gateway's peers, which `wg` may have changed.
    pub fn new(config: &'a Config, running: Vec<(PublicKey, Vec<IpNet>)>) -> Self {
        let (mut by_name, mut by_key) = (HashMap::<_, Vec<_>>::new(), HashMap::new());
        for (at, peer) in config.peers.iter().enumerate() {
            by_key.insert(peer.public_key, Holder::Peer(at));
            peer.name.iter().for_each(|name| by_name.entry(name.clone()).or_default().push(at));
        }
        let holder = |key: PublicKey| by_key.get(&key).copied().unwrap_or(Holder::Running(key));
        let running =
            running.into_iter().flat_map(|(key, all)| all.into_iter().zip(std::iter::repeat(holder(key))));
        let addresses = Addresses::new(config, running);
        let (own_key, peers) =
            (config.interface.private_key.public_key(), config.peers.iter().cloned().map(Some).collect());
        Self { config, own_key, peers, by_name, by_key, addresses, touched: BTreeMap::new() }
    }

    pub fn find(&self, wanted: &str) -> Result<(usize, &Peer)> {
        let by_key = wanted.parse().ok().and_then(|key: PublicKey| self.by_key.get(&key));
        let by_key = by_key.and_then(|holder| if let Holder::Peer(at) = holder { Some(*at) } else { None });
        let at = match (by_key, self.by_name.get(wanted).map(Vec::as_slice)) {
            (Some(at), _) | (None, Some(&[at])) => Some(at),
            (None, Some([_, _, ..])) => {
                return Err(ErrorWord::AmbiguousPeer
                    .because("the file has several peers of that name; give the public key instead"));
            }
            _ => None,
        };
        // The error does not repeat the text, which may be a private key given by mistake.
        let found = at.and_then(|at| Some((at, self.peers[at].as_ref()?)));
        found
            .ok_or_else(|| ErrorWord::NoSuchPeer.because("the file has no peer with that name or public key"))
    }

    /// Takes a peer out of the draft, until [`Self::put`].
    fn take(&mut self, wanted: &str) -> Result<(usize, Peer)> {
        let (at, peer) = self.find(wanted).map(|(at, peer)| (at, peer.clone()))?;
        self.peers[at] = None;
        self.by_key.remove(&peer.public_key);
        peer.name.iter().for_each(|name| {
            _ = self.by_name.entry(name.clone()).and_modify(|all| all.retain(|it| *it != at))
        });
        self.touched.entry(at).or_default();
        Ok((at, peer))
    }

    fn put(&mut self, at: usize, peer: Peer) {
        self.by_key.insert(peer.public_key, Holder::Peer(at));
        peer.name.iter().for_each(|name| self.by_name.entry(name.clone()).or_default().push(at));
        self.peers[at] = Some(peer);
    }

    fn change(
        &mut self,
        names: &[String],
        change: impl Fn(&mut Self, usize, &mut Peer) -> Result<()>,
    ) -> Result<()> {
        names.iter().try_for_each(|name| {
            let (at, mut peer) = self.take(name)?;
            change(self, at, &mut peer).map(|()| self.put(at, peer))
        })
    }

    pub fn apply(&mut self, operation: &Operation) -> Result<()> {
        match operation {
            Operation::Add(add) => add.names.iter().try_for_each(|name| self.add(name, add)),
            Operation::Set(set) => self.change(&set.named.peers, |this, at, peer| this.set(at, peer, set)),
            Operation::Rotate(it) => {
                self.change(&it.named.peers, |this, at, peer| this.give_keys(at, peer, &it.keys))
            }
            Operation::Disable(named) | Operation::Enable(named) => {
                self.change(&named.peers, |_, _, peer| {
                    peer.is_disabled = matches!(operation, Operation::Disable(_));
                    Ok(())
                })
            }
            Operation::Remove(named) => named.peers.iter().try_for_each(|name| self.take(name).map(drop)),
        }
    }

    fn give_name(&self, peer: &mut Peer, name: &str) -> Result<()> {
        let is_free = self.by_name.get(name).is_none_or(Vec::is_empty) && self.find(name).is_err();
        peer.name = Some(name.into());
        ErrorWord::NameTaken
            .unless(is_free, || format!("the file has a peer called {} already", peer.label()))
    }

    fn give_keys(&mut self, at: usize, peer: &mut Peer, keys: &NewKeys) -> Result<()> {
        let private_key =
            if keys.public_key.is_some() { SecretKey::default() } else { random_key()?.clamped() };
        let public_key = keys.public_key.or(private_key.public_key()).context("the new key is zero")?;
        let is_free = Some(public_key) != self.own_key
            && public_key != peer.public_key
            && !self.by_key.contains_key(&public_key);
        ErrorWord::KeyTaken.unless(is_free, || "the file has that public key already".into())?;
        (peer.public_key, peer.preshared_key) = (public_key, random_key()?);
        self.touched
            .insert(at, Some(NewClient { wants_qr_code: !keys.no_qr && private_key.is_set(), private_key }));
        Ok(())
    }

    fn claim(&mut self, prefix: IpNet, at: usize, peer: &Peer) -> Result<()> {
        let holder = match self.addresses.holders.get(&prefix) {
            Some(Holder::Gateway) => Some("is the gateway's own".into()),
            Some(Holder::IPsec) => Some("belongs to an IPsec tunnel".into()),
            Some(Holder::Running(key)) if *key != peer.public_key => {
                Some(format!("belongs to the running peer {key}"))
            }
            Some(Holder::Peer(other)) => {
                self.peers[*other].as_ref().map(|it| format!("belongs to peer {}", it.label()))
            }
            _ => None,
        };
        self.addresses.claim(prefix, at);
        holder.map_or(Ok(()), |holder| Err(ErrorWord::AddressTaken.because(format!("{prefix} {holder}"))))
    }

    /// Makes the peer's prefixes these addresses and networks. Without addresses, it gets free ones.
    fn give_prefixes(
        &mut self,
        at: usize,
        peer: &mut Peer,
        addresses: Option<Vec<IpAddr>>,
        networks: &[IpNet],
    ) -> Result<()> {
        for earlier in std::mem::take(&mut peer.allowed_ips) {
            self.addresses.holders.remove(&earlier);
        }
        networks.iter().try_for_each(|network| self.claim(network.trunc(), at, peer))?;
        let addresses = addresses.map_or_else(|| self.addresses.pick(), Ok)?;
        addresses.iter().try_for_each(|address| self.claim((*address).into(), at, peer))?;
        for prefix in addresses.iter().copied().map(IpNet::from).chain(networks.iter().map(IpNet::trunc)) {
            peer.allowed_ips.extend((!peer.allowed_ips.contains(&prefix)).then_some(prefix));
        }
        let is_plain = addresses == client_file::default_addresses(&self.config.interface, &peer.allowed_ips);
        peer.client.get_or_insert_default().addresses = if is_plain { Vec::new() } else { addresses };
        Ok(())
    }

    fn add(&mut self, name: &str, add: &Add) -> Result<()> {
        let (at, mut peer) = (self.peers.len(), Peer::new(PublicKey([0; 32])));
        self.peers.push(None);
        self.give_keys(at, &mut peer, &add.keys)?;
        self.give_name(&mut peer, name)?;
        let addresses = (!add.address.is_empty()).then(|| add.address.clone());
        self.give_prefixes(at, &mut peer, addresses, &add.settings.network)?;
        self.give_settings(&mut peer, &add.settings, &[]).map(|()| self.put(at, peer))
    }

    fn set(&mut self, at: usize, peer: &mut Peer, Set { name, settings, clear, .. }: &Set) -> Result<()> {
        let has_change = name.is_some() || !clear.is_empty() || *settings != Settings::default();
        ErrorWord::Usage.unless(has_change, || {
            "say what to change; `lanegate peer set --help` lists the settings".into()
        })?;
        name.iter().try_for_each(|name| self.give_name(peer, name))?;
        if !settings.network.is_empty() || clear.contains(&Setting::Network) {
            let addresses = client_file::addresses(&self.config.interface, peer);
            self.give_prefixes(at, peer, Some(addresses), &settings.network)?;
        }
        self.give_settings(peer, settings, clear)
    }

    /// Applies every setting except `--network`, which `give_prefixes` handles.
    fn give_settings(&self, peer: &mut Peer, given: &Settings, clear: &[Setting]) -> Result<()> {
        fn update<T: Default + PartialEq>(field: &mut T, given: T, is_cleared: bool) {
            if is_cleared || given != T::default() {
                *field = given;
            }
        }
        let (mut policy, mut client) =
            (peer.policy.take().unwrap_or_default(), peer.client.take().unwrap_or_default());
        let endpoint =
            given.endpoint.as_ref().map(|text| public_endpoint(text, self.config.interface.listen_port));
        update(&mut policy.permit, rules(&given.permit)?, clear.contains(&Setting::Permit));
        update(&mut policy.deny, rules(&given.deny)?, clear.contains(&Setting::Deny));
        update(&mut policy.bits_per_second, given.rate_limit, clear.contains(&Setting::RateLimit));
        update(&mut peer.expires, given.expires, clear.contains(&Setting::Expires));
        update(&mut client.routes, given.route.clone(), clear.contains(&Setting::Route));
        update(&mut client.dns, given.dns.clone(), clear.contains(&Setting::Dns));
        update(&mut client.endpoint, endpoint.transpose()?, clear.contains(&Setting::Endpoint));
        peer.policy = (*policy != Policy::default()).then_some(policy);
        peer.client = (*client != Client::default()).then_some(client);
        Ok(())
    }

    /// Each peer that the command has named, and what its new client file needs if it gets one.
    pub fn edits(&self) -> impl Iterator<Item = (PeerEdit<'_>, Option<&NewClient>)> {
        let edit = |at: &usize| PeerEdit { old: self.config.peers.get(*at), new: self.peers[*at].as_ref() };
        let all = self.touched.iter().map(move |(at, client)| (edit(at), client.as_ref()));
        all.filter(|(edit, _)| edit.old.or(edit.new).is_some())
    }
}
