//! One PostgreSQL server.

use super::{Certificates, Port, Process};
use std::net::SocketAddr;
use std::ops::Deref;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

/// A PostgreSQL server with durable commits, whose superuser `dlock` has the password `secret`. It
/// derefs to its [`Process`].
pub struct Postgres {
    process: Process,
    port: Port,
    command: Vec<String>,
}

impl Postgres {
    /// Starts a server.
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// Starts a server with more settings, such as `["fsync=off"]`.
    pub fn start_with(settings: &[&str]) -> Self {
        let server = Self::prepare(settings);
        std::fs::write(server.directory().join("password"), "secret").expect("a password file");
        let options = "-D data -U dlock -A md5 --pwfile password --no-sync --no-locale -E UTF8";
        assert!(server.run("initdb", options), "initdb failed");
        server.restart();
        server
    }

    /// Starts a server that offers TLS.
    pub fn start_with_tls(certificates: &Certificates) -> Self {
        let mut server = Self::start();
        let owner = std::fs::metadata(server.directory()).expect("a directory").uid();
        for (from, to) in [("server.pem", "data/server.crt"), ("server.key", "data/server.key")] {
            let to = server.directory().join(to);
            std::fs::copy(certificates.path(from), &to).expect("a copy");
            std::os::unix::fs::chown(to, Some(owner), None).expect("a new owner");
        }
        server.command.push("--ssl=on".into());
        server.restart();
        server
    }

    /// Starts a hot standby of this server.
    pub fn standby(&self) -> Self {
        let standby = Self::prepare(&[]);
        let options = format!("-D data -R --no-sync -c fast -d {}", self.url());
        assert!(standby.run("pg_basebackup", &options), "pg_basebackup failed");
        standby.restart();
        standby
    }

    /// Crashes the server if it runs, and starts it again on the same port and directory.
    pub fn restart(&self) {
        let is_ready = || self.run("pg_isready", &format!("-q -h 127.0.0.1 -p {}", self.port));
        // This writes no checkpoint. Unlike SIGKILL, it leaves no child to hold the shared memory.
        if is_ready() {
            self.run("pg_ctl", "stop -D data -m immediate");
        }
        self.process.start(&self.command, is_ready);
    }

    /// The server's address.
    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// The superuser's URL.
    pub fn url(&self) -> String {
        format!("postgres://dlock:secret@{}/postgres", self.address())
    }

    fn prepare(settings: &[&str]) -> Self {
        let (process, port) = (Process::prepare("postgres"), Port::reserve());
        if rustix::process::geteuid().is_root() {
            let chown = Command::new("chown").arg("nobody").arg(process.directory()).status();
            assert!(chown.expect("chown starts").success());
        }
        let base = [
            "listen_addresses=127.0.0.1",
            "unix_socket_directories=",
            "max_connections=500",
            // A killed server would leave the default kind behind, outside its directory.
            "dynamic_shared_memory_type=mmap",
        ];
        let mut command = program("postgres");
        command.extend(["-D", "data", "-p", &port.to_string()].map(String::from));
        command.extend(base.iter().chain(settings).map(|setting| format!("--{setting}")));
        Self { process, port, command }
    }

    fn run(&self, name: &str, arguments: &str) -> bool {
        let program = program(name);
        let mut command = Command::new(&program[0]);
        command.args(&program[1..]).args(arguments.split(' ')).current_dir(self.directory());
        command.output().expect("`scripts/test` installs PostgreSQL").status.success()
    }
}

/// The command for one of PostgreSQL's programs, which Debian keeps off the path and which refuse
/// to run as root.
fn program(name: &str) -> Vec<String> {
    let versions = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let found = versions
        .map(|version| version.path().join("bin").join(name))
        .filter(|path| path.exists())
        .max();
    let unprivileged = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"];
    let prefix = unprivileged.into_iter().filter(|_| rustix::process::geteuid().is_root());
    let path = found.as_deref().unwrap_or(Path::new(name)).display().to_string();
    prefix.map(String::from).chain([path]).collect()
}

impl Deref for Postgres {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}
