//! A TCP proxy on loopback, for tests of network faults.
//!
//! It can delay, silence and cut the connections that pass through it. It can also be moved to
//! another server, as a load balancer's address is in a failover.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::free_port;

/// The target of a proxy that has been dropped.
const CLOSED: u16 = 0;
/// How many chunks may wait out their delay, in one direction of a connection.
const MAX_WAITING_CHUNKS: usize = 1024;
const MAX_CHUNK_BYTES: usize = 64 << 10;

/// A TCP proxy that injects faults. Dropping it closes its port.
#[derive(Debug)]
pub struct Proxy {
    port: u16,
    state: Arc<State>,
}

#[derive(Debug, Default)]
struct State {
    /// The port that new connections are forwarded to.
    target: AtomicU16,
    delay_micros: AtomicU64,
    /// New connections are silent from the start.
    is_black_hole: AtomicBool,
    links: Mutex<Vec<Weak<Link>>>,
    /// The silent connections. Holding them here keeps them open, so that neither end notices if
    /// the other one closes.
    silent: Mutex<Vec<Arc<Link>>>,
}

/// One connection through a proxy.
#[derive(Debug)]
pub struct Link {
    client: TcpStream,
    server: TcpStream,
    is_silent: AtomicBool,
}

#[derive(Clone, Copy)]
enum Direction {
    ToServer,
    ToClient,
}

/// Bytes that have been read from one end, and when to write them to the other.
struct Chunk {
    bytes: Vec<u8>,
    due: Instant,
}

impl Link {
    /// Closes both ends.
    pub fn cut(&self) {
        let _ = self.client.shutdown(Shutdown::Both);
        let _ = self.server.shutdown(Shutdown::Both);
    }

    fn source(&self, direction: Direction) -> &TcpStream {
        match direction {
            Direction::ToServer => &self.client,
            Direction::ToClient => &self.server,
        }
    }

    fn destination(&self, direction: Direction) -> &TcpStream {
        match direction {
            Direction::ToServer => &self.server,
            Direction::ToClient => &self.client,
        }
    }

    fn is_silent(&self) -> bool {
        self.is_silent.load(Ordering::SeqCst)
    }

    /// Writes each chunk when it is due, and closes the destination after the last one. A silent
    /// link does neither.
    fn write_chunks(&self, direction: Direction, chunks: mpsc::Receiver<Chunk>) {
        let mut destination = self.destination(direction);
        for chunk in chunks {
            std::thread::sleep(chunk.due.saturating_duration_since(Instant::now()));
            if self.is_silent() {
                continue;
            }
            if destination.write_all(&chunk.bytes).is_err() {
                break;
            }
        }
        if !self.is_silent() {
            let _ = destination.shutdown(Shutdown::Both);
        }
    }
}

impl Proxy {
    /// Listens on a free port, and forwards to a port on loopback.
    pub fn start(target: u16) -> Result<Self> {
        let proxy = Self {
            port: free_port()?,
            state: Arc::new(State {
                target: target.into(),
                ..State::default()
            }),
        };
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, proxy.port))?;
        let state = proxy.state.clone();
        std::thread::spawn(move || state.accept(&listener));
        Ok(proxy)
    }

    /// The port that it listens on.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Sends new connections to another port. Those that are open stay where they are.
    pub fn move_to(&self, target: u16) {
        self.state.target.store(target, Ordering::SeqCst);
    }

    /// Adds this much time in each direction.
    pub fn delay(&self, each_way: Duration) {
        self.state
            .delay_micros
            .store(each_way.as_micros() as u64, Ordering::SeqCst);
    }

    /// The connections that are open, oldest first.
    pub fn links(&self) -> Vec<Arc<Link>> {
        self.state
            .links
            .lock()
            .unwrap()
            .iter()
            .filter_map(Weak::upgrade)
            .collect()
    }

    /// Makes these connections drop all data from now on, without closing them.
    pub fn silence(&self, links: impl IntoIterator<Item = Arc<Link>>) {
        for link in links {
            self.state.silence(link);
        }
    }

    /// Silences every connection, and each new one until [`Self::heal`].
    pub fn black_hole(&self) {
        self.state.is_black_hole.store(true, Ordering::SeqCst);
        self.silence(self.links());
    }

    /// Ends every fault. The silent connections are cut.
    pub fn heal(&self) {
        self.state.is_black_hole.store(false, Ordering::SeqCst);
        self.delay(Duration::ZERO);
        for link in self.state.silent.lock().unwrap().drain(..) {
            link.cut();
        }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.heal();
        self.move_to(CLOSED);
        // This wakes the thread that accepts connections, so that it sees that it must stop.
        let _ = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port));
    }
}

impl State {
    fn silence(&self, link: Arc<Link>) {
        link.is_silent.store(true, Ordering::SeqCst);
        self.silent.lock().unwrap().push(link);
    }

    /// Forwards each new connection, until the proxy is dropped.
    fn accept(self: &Arc<Self>, listener: &TcpListener) {
        for client in listener.incoming().flatten() {
            let target = self.target.load(Ordering::SeqCst);
            if target == CLOSED {
                return;
            }
            // If the server is down, the client sees its connection close.
            let _ = self.forward(client, target);
        }
    }

    fn forward(self: &Arc<Self>, client: TcpStream, port: u16) -> std::io::Result<()> {
        let server = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let link = Arc::new(Link {
            client,
            server,
            is_silent: AtomicBool::new(false),
        });

        self.register(&link);
        if self.is_black_hole.load(Ordering::SeqCst) {
            self.silence(link.clone());
        }
        self.start_copying(&link, Direction::ToServer);
        self.start_copying(&link, Direction::ToClient);
        Ok(())
    }

    fn register(&self, link: &Arc<Link>) {
        let mut links = self.links.lock().unwrap();
        links.retain(|link| link.strong_count() > 0);
        links.push(Arc::downgrade(link));
    }

    /// One thread reads while another waits and writes, so a delay does not lower the throughput.
    fn start_copying(self: &Arc<Self>, link: &Arc<Link>, direction: Direction) {
        let (sender, receiver) = mpsc::sync_channel(MAX_WAITING_CHUNKS);

        let state = self.clone();
        let reading = link.clone();
        std::thread::spawn(move || state.read_chunks(reading.source(direction), sender));

        let writing = link.clone();
        std::thread::spawn(move || writing.write_chunks(direction, receiver));
    }

    fn read_chunks(&self, mut source: &TcpStream, chunks: mpsc::SyncSender<Chunk>) {
        let mut buffer = vec![0; MAX_CHUNK_BYTES];
        while let Ok(length) = source.read(&mut buffer)
            && length > 0
        {
            let delay = Duration::from_micros(self.delay_micros.load(Ordering::SeqCst));
            let chunk = Chunk {
                bytes: buffer[..length].to_vec(),
                due: Instant::now() + delay,
            };
            if chunks.send(chunk).is_err() {
                return;
            }
        }
    }
}
