//! Every stage that a packet passes through the gateway, in one function: [`DataPath::forward`].
//!
//! ```text
//! from a peer:  receive ─► decapsulate ─► decrypt ─► filter, route, NAT ─────────────────────────────► transmit
//! to a peer:    receive ───────────────────────────► NAT, route, filter ─► encrypt ─► encapsulate ─► transmit
//! peer to peer: receive ─► decapsulate ─► decrypt ─► filter, route ──────► encrypt ─► encapsulate ─► transmit
//! ```
//!
//! Each stage empties its queue and fills those of later stages, so a packet skips the stages that are not for it. A
//! bypass port (a NIC on AF_XDP or DPDK) gives us whole Ethernet frames. Without one (the kernel path), sockets do the
//! encapsulation, and LAN packets come and go by the TUN device, behind which the host's kernel routes and does NAT.

use std::io;
use std::sync::Arc;

use lanegate_packet::tap::Disposition::{FromPeer, ToPeer};
use lanegate_packet::tunnel::{ControlPlane, DataPlane, Datagram, Inner};
use lanegate_packet::{DropReason, Frame, Via};
use lanegate_router::{Batch, Router};

use crate::cipher_stage::{CipherMode, CipherStage};
use crate::handoff::{Handoff, Handoffs, Priority};
use crate::host_queue::HostQueue;
use crate::io::{Io, TCP, UDP};
use crate::loops::LoopGuard;
use crate::nested_loops::NestedLoopGuard;
use crate::shared::Shared;
use crate::tcp::TcpUnderlay;

/// Where one call of [`DataPath::forward`] takes its packets from.
#[derive(Clone, Copy)]
pub enum Input {
    /// One of this worker's receive queues on bypass ports.
    Queue(usize),
    /// Such a receive queue while a pipeline sheds load. Only handshakes, ARP and NDP are kept.
    OverloadedQueue(usize),
    /// The TUN device.
    Host,
    /// One file descriptor of the kernel's [`UDP`] or [`TCP`] sockets, which carry the tunnels' encrypted datagrams.
    Socket { underlay: usize, descriptor: usize },
    /// Packets that other workers have handed over, because this one owns their NAT, policy, TCP state or device queue.
    Handoffs(Priority),
    /// In a pipeline, the oldest job on the job ring of `worker`, with its cipher work done. Only the exit reads it.
    FinishedJob { worker: usize },
    /// No new packets. Timers, commands or the last call have left some in the queues.
    Queued,
}

/// The stages of one worker (a thread that forwards packets), and the queues between them.
pub struct DataPath<C: ControlPlane> {
    pub shared: Arc<Shared<C>>,
    pub io: Io,
    pub host_queue: HostQueue,
    pub tcp: TcpUnderlay,
    pub router: Router,
    /// The tunnel protocol: keys, nonces, the cipher and the replay check.
    pub protocol: C::Data,
    pub cipher: CipherStage<C>,
    pub handoffs: Handoffs,
    pub loop_guard: LoopGuard,
    pub nested_loop_guard: NestedLoopGuard,
    /// The queues that the router fills. It empties the next three: `received`, `decrypted` and `encrypted`.
    pub batch: Batch,
    pub received: Vec<Frame>,
    pub decrypted: Vec<Inner>,
    /// Datagrams to encapsulate: the output of stage 5, and the control thread's handshake messages.
    pub encrypted: Vec<Datagram>,
}

impl<C: ControlPlane> DataPath<C> {
    /// Takes one batch from `input` through every stage, and returns how many packets or jobs the input had.
    pub fn forward(&mut self, input: Input) -> io::Result<usize> {
        // 1. Receive, and 2. decapsulate. Tunnel datagrams go to `batch.to_decrypt` without their outer headers.
        // Packets from the LAN skip stages 2 and 3: `route_from_device` and `route_from_host` do their stage 4 here.
        let count = match input {
            Input::Queue(queue) | Input::OverloadedQueue(queue) => {
                let (device, count) =
                    self.io.read_queue(queue, &mut self.received, &mut self.batch.context)?;
                if count == 0 {
                    return Ok(0);
                }
                if let Input::OverloadedQueue(_) = input {
                    self.drop_data_frames();
                }
                self.router.route_from_device(device, &mut self.received, &mut self.batch);
                count
            }
            Input::Host => {
                let Self { shared, io, router, batch, received, .. } = self;
                self.host_queue.read(io, router, received, &mut batch.context)?;
                let (count, looping) = (received.len(), &shared.looping_flows);
                self.nested_loop_guard.check(received, C::Data::is_data, looping, router, &mut batch.context);
                router.route_from_host(received, batch);
                count
            }
            Input::Socket { underlay, descriptor } => {
                self.io.read_socket(underlay, descriptor, &mut self.batch.to_decrypt, &mut self.batch.context)
            }
            Input::Handoffs(priority) => self.accept_handoffs(priority),
            Input::FinishedJob { worker } => usize::from(self.cipher.collect(worker)),
            Input::Queued => 0,
        };
        let Self { shared, io, tcp, router, protocol, cipher, handoffs, batch, decrypted, encrypted, .. } =
            self;
        tcp.decapsulate(router, batch, handoffs);

        // A pipeline cuts this function at the cipher. On the entrance worker, stages 3 and 5 fill one job, which any
        // free thread runs. The exit worker gets it as `Input::FinishedJob`, and goes on after `decrypt` and `encrypt`.
        let mode = cipher.choose_mode(packets_for_cipher(batch));
        if mode == CipherMode::Overloaded {
            // The job ring is full. Only handshakes get through, as they need no cipher job.
            let is_data = |it: &mut Datagram| {
                matches!(it.path.via, Via::Listener(_)) || !C::Data::is_control(&it.frame)
            };
            let data = batch.to_decrypt.extract_if(.., is_data);
            data.for_each(|it| batch.context.sink.discard_datagram(it, DropReason::Overload));
        }

        // 3. Decrypt: find each datagram's session, check its tag and decrypt it, then drop replays. Handshakes are
        // punted to the control thread instead.
        let mut job_size = batch.to_decrypt.len();
        batch.context.capture_datagrams(&batch.to_decrypt, FromPeer);
        protocol.look_up_keys(&mut batch.to_decrypt, &mut cipher.job.inbound, &mut batch.context);
        protocol.check_replay(cipher.decrypt(mode), decrypted, &mut batch.context);

        // 4. Filter and route: check the source against the peer's allowed IPs, apply its policy, look up the route and
        // do NAT. A packet then waits in `batch.to_devices`, `batch.to_host` or, if relayed, `batch.to_encrypt`.
        // The frames of a pipeline's job are in another core's cache.
        let is_from_another_core = matches!(input, Input::FinishedJob { .. });
        if !decrypted.is_empty() {
            if is_from_another_core {
                decrypted.iter().for_each(|packet| packet.frame.prefetch());
            }
            batch.context.capture_inner(decrypted, FromPeer);
            router.route_from_tunnels(decrypted, batch);
        }

        // 5. Encrypt: give each packet its key and nonce, then encrypt it in place. For a peer without a session, the
        // protocol keeps a copy in its backlog and asks for a handshake. A tunnel whose datagrams must not overtake
        // each other has one worker for this stage.
        if mode == CipherMode::Overloaded {
            drop_unencrypted(batch);
        } else {
            self.loop_guard.check(batch, |tunnel| protocol.endpoint(tunnel));
            if protocol.may_need_one_sender() && shared.plan.workers() > 1 {
                let sender =
                    |tunnel| protocol.needs_one_sender(tunnel).then(|| shared.plan.sender_of(tunnel));
                router.hand_off_to_senders(batch, sender);
            }
            batch.context.capture_inner(&batch.to_encrypt, ToPeer);
            if !batch.to_encrypt.is_empty() || protocol.has_backlog() {
                job_size += batch.to_encrypt.len() + usize::from(protocol.has_backlog());
                let (mtu, job) = (router.tunnel_mtu(), &mut cipher.job.outbound);
                protocol.assign_nonces(&mut batch.to_encrypt, mtu, job, &mut batch.context);
            }
        }
        C::Data::emit(cipher.encrypt(mode, job_size), encrypted);
        if is_from_another_core {
            encrypted.iter().for_each(|datagram| datagram.frame.prefetch_headroom());
        }

        // 6. Encapsulate: put the outer headers on each datagram. Those that no bypass port has a route for, which on
        // the kernel path is all, are left as they are for the kernel's sockets.
        batch.context.capture_datagrams(encrypted, ToPeer);
        tcp.encapsulate(encrypted, io.sockets[TCP].is_some(), router, batch, handoffs);
        router.encapsulate_udp(encrypted, batch);

        // 7. Transmit. Packets that need another worker's transmit queue or state are posted to that worker.
        io.write_socket(TCP, &mut tcp.to_socket, &mut batch.context);
        io.write_socket(UDP, &mut batch.to_udp_socket, &mut batch.context);
        io.write_devices(batch, handoffs);
        handoffs.post(&shared.mailboxes, router, batch);
        shared.punt(protocol.punted(), &mut batch.context);
        batch.context.sink.flush();
        Ok(count)
    }

    /// Whether [`Input::Queued`] has packets for the cipher.
    pub fn has_queued_packets(&self) -> bool {
        self.protocol.has_backlog() || packets_for_cipher(&self.batch) > 0
    }

    /// Puts each packet from another worker into the stage at which that worker stopped.
    fn accept_handoffs(&mut self, priority: Priority) -> usize {
        let batch = &mut self.batch;
        let handoffs = self.handoffs.take(&self.shared.mailboxes, priority);
        let count = handoffs.len();
        for handoff in handoffs {
            match handoff {
                Handoff::Route(packet) => self.router.route_handoff(packet, batch),
                Handoff::Notice(notice) => self.router.apply_notice(notice, batch),
                Handoff::TcpSegment(frame) => batch.to_tcp_stack.push(frame),
                Handoff::TcpDatagram(datagram) => self.tcp.to_socket.push(datagram),
                Handoff::Transmit(Some(device), frame) => batch.to_devices[device].push(frame),
                Handoff::Transmit(None, frame) => batch.to_host.push(frame),
            }
        }
        count
    }

    fn drop_data_frames(&mut self) {
        self.received.iter().for_each(Frame::prefetch);
        let data = self.received.extract_if(.., |it| !self.router.may_be_control(it, C::Data::is_control));
        data.for_each(|frame| self.batch.context.sink.discard(frame, DropReason::Overload));
    }
}

#[inline]
fn packets_for_cipher(batch: &Batch) -> usize {
    batch.to_decrypt.len() + batch.to_encrypt.len() + batch.to_loop_check.len()
}

/// Routed packets cannot wait for room on the job ring: their tunnel identifier could go to another peer meanwhile.
fn drop_unencrypted(batch: &mut Batch) {
    let packets = batch.to_encrypt.drain(..).chain(batch.to_loop_check.drain(..).map(|(packet, _)| packet));
    packets.for_each(|it| batch.context.sink.discard_inner(it, DropReason::Overload));
}
