//! One MariaDB server.

use super::{Port, Process};
use std::io::Read;
use std::net::{SocketAddr, TcpStream};
use std::ops::Deref;
use std::process::Command;

const SETUP: &str = "CREATE DATABASE IF NOT EXISTS shop;
CREATE USER IF NOT EXISTS 'dlock'@'127.0.0.1' IDENTIFIED BY 'secret';
GRANT ALL ON *.* TO 'dlock'@'127.0.0.1' WITH GRANT OPTION;
";

/// A server with durable commits and a database `shop`, whose superuser `dlock` has the password
/// `secret`. It derefs to its [`Process`].
pub struct MySql {
    process: Process,
    port: Port,
    command: Vec<String>,
}

impl MySql {
    /// Starts a server.
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// Starts a server with more arguments, such as `["--read-only"]`.
    pub fn start_with(arguments: &[&str]) -> Self {
        let (process, port) = (Process::prepare("mysql"), Port::reserve());
        let directory = process.directory().display();
        std::fs::write(process.directory().join("setup.sql"), SETUP).expect("a setup file");
        let mut common = vec![
            "--no-defaults".into(),
            format!("--datadir={directory}/data"),
            format!("--tmpdir={directory}"),
        ];
        common.extend(["--skip-name-resolve", "--innodb-log-file-size=16M"].map(String::from));
        common.extend(rustix::process::geteuid().is_root().then(|| "--user=root".into()));
        let install =
            Command::new("mariadb-install-db").args(&common).arg("--skip-test-db").output();
        let install = install.expect("`scripts/test` installs MariaDB");
        assert!(install.status.success(), "{}", String::from_utf8_lossy(&install.stderr));
        let own = [
            format!("--port={port}"),
            format!("--socket={directory}/socket"),
            format!("--init-file={directory}/setup.sql"),
        ];
        let fixed =
            ["--bind-address=127.0.0.1", "--max-connections=1000", "--max-connect-errors=1000000"];
        let rest = fixed.iter().chain(arguments).map(ToString::to_string);
        let command = ["/usr/sbin/mariadbd".into()]
            .into_iter()
            .chain(common)
            .chain(own)
            .chain(rest)
            .collect();
        let server = Self { process, port, command };
        server.restart();
        server
    }

    /// Kills the server if it runs, and starts it again on the same port and directory.
    pub fn restart(&self) {
        let greets = || {
            TcpStream::connect(self.address()).and_then(|mut stream| stream.read_exact(&mut [0]))
        };
        self.process.start(&self.command, || greets().is_ok());
    }

    /// The server's address.
    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// The superuser's URL.
    pub fn url(&self) -> String {
        format!("mysql://dlock:secret@{}/shop", self.address())
    }
}

impl Deref for MySql {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}
