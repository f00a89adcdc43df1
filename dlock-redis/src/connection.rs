//! One RESP3 socket, which its user reads and writes itself.
//!
//! The client library's connections run a task of their own. Waking it for each request and reply
//! brings in a second thread, which costs a lone caller more than the round trip does.

use crate::errors::{from_server, garbled, link_failed};
use combine::parser::combinator::AnySendSyncPartialState;
use combine::stream::PointerOffset;
use dlock_core::Result;
use redis::{Cmd, FromRedisValue, PushKind, Value, parse_redis_value_async};
use std::convert::Infallible;
use std::io;
use std::pin::pin;
use std::time::Duration;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::time::timeout;

pub(crate) struct Connection {
    reader: BufReader<OwnedReadHalf>,
    writer: OwnedWriteHalf,
    decoder: combine::stream::Decoder<AnySendSyncPartialState, PointerOffset<[u8]>>,
    outgoing: Vec<u8>,
    /// A request has not had its reply, so the next reply may belong to it.
    out_of_step: bool,
}

impl Connection {
    pub async fn dial(host: &str, port: u16) -> Result<Self> {
        let stream = TcpStream::connect((host, port)).await.map_err(link_failed)?;
        stream.set_nodelay(true).map_err(link_failed)?;
        let (reader, writer) = stream.into_split();
        Ok(Self {
            reader: BufReader::new(reader),
            writer,
            decoder: Default::default(),
            outgoing: Vec::new(),
            out_of_step: false,
        })
    }

    /// Whether it is known to be of no more use. Between requests, a server sends only its close.
    pub fn is_closed(&self) -> bool {
        let quiet = |error: io::Error| error.kind() == io::ErrorKind::WouldBlock;
        self.out_of_step || !self.reader.get_ref().try_read(&mut [0]).is_err_and(quiet)
    }

    /// Sends the commands in one write. Their keys are all of one shard. A reply may be an error.
    pub async fn exchange(&mut self, commands: &[Cmd]) -> Result<Vec<Value>> {
        self.out_of_step = true;
        self.outgoing.clear();
        commands.iter().for_each(|command| command.write_packed_command(&mut self.outgoing));
        self.writer.write_all(&self.outgoing).await.map_err(link_failed)?;
        let mut replies = Vec::with_capacity(commands.len());
        while replies.len() < commands.len() {
            let reply = parse_redis_value_async(&mut self.decoder, &mut self.reader).await;
            replies.push(reply.map_err(link_failed)?);
        }
        self.out_of_step = false;
        Ok(replies)
    }

    pub async fn ask<T: FromRedisValue>(&mut self, command: &Cmd) -> Result<T> {
        parse(self.exchange(std::slice::from_ref(command)).await?.pop().ok_or_else(garbled)?)
    }

    /// Passes on each published message until the connection fails. After a `silence` it asks for
    /// a sign of life, which a refusal gives as well as an answer, and waits for `patience`.
    pub async fn listen(
        mut self,
        silence: Duration,
        patience: Duration,
        hear: impl Fn(&[u8]),
    ) -> Result<Infallible> {
        let ping = redis::cmd("PING").get_packed_command();
        loop {
            let mut next = pin!(parse_redis_value_async(&mut self.decoder, &mut self.reader));
            let value = match timeout(silence, &mut next).await {
                Ok(value) => value,
                Err(_) => {
                    self.writer.write_all(&ping).await.map_err(link_failed)?;
                    timeout(patience, next).await.map_err(link_failed)?
                }
            };
            if let Value::Push { kind: PushKind::Message, data } = value.map_err(link_failed)?
                && let [_, Value::BulkString(message)] = &data[..]
            {
                hear(message);
            }
        }
    }
}

/// Reads a reply, which may be the server's error.
pub(crate) fn parse<T: FromRedisValue>(reply: Value) -> Result<T> {
    if let Value::ServerError(error) = reply {
        return Err(from_server(&format!("{} {}", error.code(), error.details().unwrap_or(""))));
    }
    T::from_redis_value(reply).map_err(|error| garbled().with_source(error))
}
