//! A loopback link that adds a delay to each round trip.
//!
//! It sleeps on threads. The tests' proxy sleeps to the next whole millisecond, which would hide a
//! client's own delays in the rounding.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

/// Returns the port that leads to `server`, for the rest of this process's life.
pub fn to(server: u16, delay: Duration) -> u16 {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("a port is free");
    let port = listener.local_addr().expect("it is bound").port();
    thread::spawn(move || {
        listener
            .incoming()
            .try_for_each(|client| carry(client?, server, delay))
    });
    port
}

fn carry(mut client: TcpStream, server: u16, delay: Duration) -> io::Result<()> {
    let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, server))?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (mut requests, mut replies) = (client.try_clone()?, server.try_clone()?);
    let (sender, in_transit) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = [0; 64 * 1024];
        while let Ok(length @ 1..) = requests.read(&mut buffer) {
            let _ = sender.send((Instant::now() + delay, buffer[..length].to_vec()));
        }
    });
    thread::spawn(move || {
        for (due, bytes) in in_transit {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            server.write_all(&bytes)?;
        }
        server.shutdown(Shutdown::Write)
    });
    thread::spawn(move || {
        let mut buffer = [0; 64 * 1024];
        while let Ok(length @ 1..) = replies.read(&mut buffer) {
            client.write_all(&buffer[..length])?;
        }
        client.shutdown(Shutdown::Write)
    });
    Ok(())
}
