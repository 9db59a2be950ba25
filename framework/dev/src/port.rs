//! Ports on loopback.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Result, bail};

/// The ports from 10000 to 29999 lie below those that systems give to outgoing connections.
const FIRST_PORT: u32 = 10_000;
const PORT_COUNT: u32 = 20_000;
const MAX_TRIES: u32 = 10_000;
/// Spreads the first tries of processes whose ids are close together.
const PORTS_PER_PROCESS: u32 = 617;

/// A port on loopback that nothing listens on.
///
/// No outgoing connection can get this port, so it stays free while its server restarts.
pub fn free_port() -> Result<u16> {
    static TRIES: AtomicU32 = AtomicU32::new(0);

    let start = std::process::id().wrapping_mul(PORTS_PER_PROCESS);
    for _ in 0..MAX_TRIES {
        let offset = start.wrapping_add(TRIES.fetch_add(1, Ordering::Relaxed));
        let port = (FIRST_PORT + offset % PORT_COUNT) as u16;
        if is_free(port) {
            return Ok(port);
        }
    }
    bail!("no port is free")
}

/// The given port if it is free, and otherwise any free port.
pub(crate) fn preferred_or_free(port: u16) -> Result<u16> {
    if is_free(port) { Ok(port) } else { free_port() }
}

/// Whether a server could listen on the port.
pub(crate) fn is_free(port: u16) -> bool {
    TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok()
}

/// Whether a server accepts connections on the port.
pub(crate) fn is_listening(port: u16) -> bool {
    TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok()
}
