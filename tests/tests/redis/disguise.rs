//! Makes Redis look like another make of server, by replacing a text in its replies.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::thread;

use lock_tests::Redis;

/// Two texts of the same length.
type Rewrite = Option<[&'static str; 2]>;

/// The URL of a proxy that says `to` wherever the server says `from`.
pub fn disguise(server: &Redis, from: &'static str, to: &'static str) -> String {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let (url, port) = (
        format!("redis://{}", listener.local_addr().unwrap()),
        server.port(),
    );
    thread::spawn(move || {
        while let Ok((client, _)) = listener.accept()
            && let Ok(server) = TcpStream::connect((Ipv4Addr::LOCALHOST, port))
        {
            copy(&client, &server, None);
            copy(&server, &client, Some([from, to]));
        }
    });
    url
}

fn copy(from: &TcpStream, to: &TcpStream, rewrite: Rewrite) {
    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
    to.set_nodelay(true).unwrap();
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let bytes = &mut buffer[..length];
            if let Some([old, new]) = rewrite {
                for at in 0..length {
                    if bytes[at..].starts_with(old.as_bytes()) {
                        bytes[at..at + old.len()].copy_from_slice(new.as_bytes());
                    }
                }
            }
            if to.write_all(bytes).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    });
}
