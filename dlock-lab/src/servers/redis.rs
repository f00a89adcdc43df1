//! One `redis-server`.

use super::{Port, Process};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::ops::Deref;
use std::time::Duration;

/// A `redis-server` that saves nothing unless told to. It derefs to its [`Process`], which can
/// `kill`, `freeze` and `thaw` it.
pub struct Redis {
    process: Process,
    port: Port,
    command: Vec<String>,
}

impl Redis {
    /// Starts a server.
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// Starts a server with more arguments, such as `["--requirepass", "secret"]`.
    pub fn start_with(arguments: &[&str]) -> Self {
        let port = Port::reserve();
        let number = port.to_string();
        let base = ["redis-server", "--bind", "127.0.0.1", "--port", &number, "--save", ""];
        let command = base.iter().chain(arguments).map(ToString::to_string).collect();
        let redis = Self { process: Process::prepare("redis"), port, command };
        redis.restart();
        redis
    }

    /// Kills the server if it runs, and starts it again on the same port and directory.
    pub fn restart(&self) {
        let is_ready = || self.ping().is_ok_and(|reply| !reply.starts_with("-LOADING"));
        self.process.start(&self.command, is_ready);
    }

    /// The server's port.
    pub fn port(&self) -> u16 {
        self.port.number()
    }

    /// The server's address.
    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// `redis://127.0.0.1:port`.
    pub fn url(&self) -> String {
        format!("redis://{}", self.address())
    }

    fn ping(&self) -> io::Result<String> {
        let mut stream = TcpStream::connect(self.address())?;
        stream.set_read_timeout(Some(Duration::from_secs(1)))?;
        stream.write_all(b"PING\r\n")?;
        BufReader::new(stream).lines().next().ok_or(io::ErrorKind::UnexpectedEof)?
    }
}

impl Deref for Redis {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}
