//! One address on loopback in front of a server. It can be moved to another server, as a load balancer's is, and it
//! can delay, silence and cut the connections that pass through it.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::free_port;

/// The target of a proxy that has been dropped.
const CLOSED: u16 = 0;

/// A TCP proxy that makes faults. Dropping it closes its port.
#[derive(Debug)]
pub struct Proxy {
    port: u16,
    state: Arc<State>,
}

#[derive(Debug, Default)]
struct State {
    target: AtomicU16,
    delay_micros: AtomicU64,
    /// New connections are silent from the start.
    is_black_hole: AtomicBool,
    links: Mutex<Vec<Weak<Link>>>,
    /// These are kept open whatever their ends do, so that neither end hears of the other.
    silent: Mutex<Vec<Arc<Link>>>,
}

/// One connection through a proxy.
#[derive(Debug)]
pub struct Link {
    sockets: [TcpStream; 2],
    is_silent: AtomicBool,
}

impl Link {
    /// Closes both ends.
    pub fn cut(&self) {
        for socket in &self.sockets {
            let _ = socket.shutdown(Shutdown::Both);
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
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                match state.target.load(Ordering::SeqCst) {
                    CLOSED => return,
                    // A client whose server is down sees its connection close.
                    port => _ = state.forward(client, port),
                }
            }
        });
        Ok(proxy)
    }

    /// The port that it listens on.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// New connections go to this port. Those that are open stay where they are.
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

    /// These connections carry nothing more, and are not closed.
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
        // This wakes the thread that listens.
        let _ = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port));
    }
}

impl State {
    fn silence(&self, link: Arc<Link>) {
        link.is_silent.store(true, Ordering::SeqCst);
        self.silent.lock().unwrap().push(link);
    }

    fn forward(self: &Arc<Self>, client: TcpStream, port: u16) -> std::io::Result<()> {
        let server = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let link = Arc::new(Link {
            sockets: [client, server],
            is_silent: false.into(),
        });
        {
            let mut links = self.links.lock().unwrap();
            links.retain(|link| link.strong_count() > 0);
            links.push(Arc::downgrade(&link));
        }
        if self.is_black_hole.load(Ordering::SeqCst) {
            self.silence(link.clone());
        }
        for (from, to) in [(0, 1), (1, 0)] {
            // Reading goes on while earlier bytes wait, so a delay does not lower the throughput.
            let (sender, receiver) = mpsc::sync_channel(1024);
            let (state, reading, writing) = (self.clone(), link.clone(), link.clone());
            std::thread::spawn(move || state.read(&reading.sockets[from], sender));
            std::thread::spawn(move || write(&writing, to, receiver));
        }
        Ok(())
    }

    fn read(&self, mut socket: &TcpStream, chunks: mpsc::SyncSender<(Instant, Vec<u8>)>) {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(length @ 1..) = socket.read(&mut buffer) {
            let due =
                Instant::now() + Duration::from_micros(self.delay_micros.load(Ordering::SeqCst));
            if chunks.send((due, buffer[..length].into())).is_err() {
                return;
            }
        }
    }
}

fn write(link: &Link, to: usize, chunks: mpsc::Receiver<(Instant, Vec<u8>)>) {
    let is_silent = || link.is_silent.load(Ordering::SeqCst);
    for (due, chunk) in chunks {
        std::thread::sleep(due.saturating_duration_since(Instant::now()));
        if !is_silent() && (&link.sockets[to]).write_all(&chunk).is_err() {
            break;
        }
    }
    if !is_silent() {
        let _ = link.sockets[to].shutdown(Shutdown::Both);
    }
}
