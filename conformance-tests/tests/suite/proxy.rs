//! Each of the proxy's faults really happens, or the cases that rely on it would prove nothing.

use dlock_conformance::{Direction, Proxy};
use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

const BRIEFLY: Duration = Duration::from_millis(200);

/// The client's and the server's end of a new connection through the proxy.
fn connect(proxy: &Proxy, listener: &TcpListener) -> (TcpStream, TcpStream) {
    let client = TcpStream::connect(proxy.route(listener.local_addr().unwrap())).unwrap();
    (client, listener.accept().unwrap().0)
}

fn start() -> (Proxy, TcpListener, TcpStream, TcpStream) {
    let (proxy, listener) = (Proxy::start(), TcpListener::bind("127.0.0.1:0").unwrap());
    let (client, server) = connect(&proxy, &listener);
    (proxy, listener, client, server)
}

fn send(mut stream: &TcpStream, byte: u8) {
    stream.write_all(&[byte]).unwrap();
}

fn receive_within(mut stream: &TcpStream, limit: Duration) -> Result<u8, ErrorKind> {
    let mut byte = [0];
    stream.set_read_timeout(Some(limit)).unwrap();
    stream.read_exact(&mut byte).map(|()| byte[0]).map_err(|error| error.kind())
}

fn receive(stream: &TcpStream) -> Result<u8, ErrorKind> {
    receive_within(stream, Duration::from_secs(10))
}

fn is_quiet(stream: &TcpStream) -> bool {
    receive_within(stream, BRIEFLY) == Err(ErrorKind::WouldBlock)
}

#[test]
fn delays_and_counts() {
    let (proxy, _listener, client, server) = start();
    proxy.delay(Direction::Replies, BRIEFLY);
    send(&client, 1);
    assert_eq!(receive(&server), Ok(1));
    let sent = Instant::now();
    send(&server, 2);
    assert_eq!(receive(&client), Ok(2));
    assert!(sent.elapsed() >= BRIEFLY);
    let traffic = proxy.traffic();
    assert_eq!((traffic.open, traffic.request_bytes, traffic.reply_bytes), (1, 1, 1));
}

#[test]
fn silence_holds_back_bytes_and_the_close() {
    let (proxy, _listener, client, server) = start();
    proxy.silence_after(1);
    send(&client, 1);
    assert_eq!(receive(&server), Ok(1));
    send(&server, 2);
    assert!(is_quiet(&client));
    send(&client, 3);
    drop(client);
    assert!(is_quiet(&server));
    proxy.heal();
    assert_eq!([receive(&server), receive(&server)], [Ok(3), Err(ErrorKind::UnexpectedEof)]);
}

#[test]
fn a_dropped_reply_ends_in_a_reset() {
    let (proxy, _listener, client, server) = start();
    proxy.drop_replies();
    send(&server, 1);
    send(&client, 2);
    assert_eq!(receive(&server), Ok(2));
    assert!(is_quiet(&client));
    proxy.heal();
    assert_eq!(receive(&client), Err(ErrorKind::ConnectionReset));
}

#[test]
fn a_refusal_lasts_until_healed_and_a_reset_does_not() {
    let (proxy, listener, client, _server) = start();
    proxy.reset();
    assert_eq!(receive(&client), Err(ErrorKind::ConnectionReset));
    let (client, server) = connect(&proxy, &listener);
    send(&client, 1);
    assert_eq!(receive(&server), Ok(1));

    proxy.refuse();
    assert_eq!(receive(&client), Err(ErrorKind::ConnectionReset));
    let refused = TcpStream::connect(proxy.route(listener.local_addr().unwrap()));
    let outcome = refused.map_err(|error| error.kind()).and_then(|client| receive(&client));
    assert_eq!(outcome, Err(ErrorKind::ConnectionReset));
    proxy.heal();
    let (client, server) = connect(&proxy, &listener);
    send(&client, 2);
    assert_eq!(receive(&server), Ok(2));
}

#[test]
fn a_stranded_request_arrives_after_a_later_one() {
    let (proxy, listener, client, server) = start();
    proxy.hold(Direction::Requests);
    send(&client, 1);
    assert!(is_quiet(&server));
    proxy.strand();
    assert_eq!(receive(&client), Err(ErrorKind::ConnectionReset));

    let (new_client, new_server) = connect(&proxy, &listener);
    send(&new_client, 2);
    assert_eq!(receive(&new_server), Ok(2));
    assert!(is_quiet(&server));
    proxy.heal();
    assert_eq!(receive(&server), Ok(1));
}
