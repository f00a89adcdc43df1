//! Sends whatever is waiting as one request.

use crate::host::Host;
use crate::{Error, Result};
use arc_swap::ArcSwap;
use futures_util::FutureExt;
use parking_lot::Mutex;
use std::collections::{HashSet, VecDeque};
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;
use tokio::runtime::{Handle, Id};
use tokio::sync::oneshot;

/// A worker lets the runtime's other tasks run first when this many more operations are expected.
const CROWD: usize = 8;
/// Batches are not made smaller than this for the sake of sharing them among connections.
const SMALLEST_SHARE: usize = 32;

/// How a [`Batcher`] reaches its server.
pub trait Transport: Send + Sync + 'static {
    /// One operation.
    type Op: Send + Sync + 'static;
    /// The answer to one operation.
    type Reply: Send + 'static;
    /// A connection. It is used on the runtime that opened it, for one batch at a time.
    type Connection: Send + 'static;

    /// Opens a connection.
    fn connect(&self) -> impl Future<Output = Result<Self::Connection>> + Send;

    /// Sends the operations and answers each, in order. An error for the whole batch, like a
    /// timeout, discards this runtime's connections.
    fn send(
        &self,
        connection: &mut Self::Connection,
        ops: &[Self::Op],
    ) -> impl Future<Output = Result<Vec<Result<Self::Reply>>>> + Send;

    /// A name that may appear only once in a batch. Later operations that bear it wait.
    fn once_per_batch(_op: &Self::Op) -> Option<&str> {
        None
    }
}

/// The size and pace of batches.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most operations in one batch.
    pub batch: usize,
    /// The most batches in flight, and so the most connections, for each runtime.
    pub in_flight: usize,
    /// How long connecting, or one batch, may take.
    pub timeout: Duration,
}

/// Gathers concurrent operations into batches. There is no timer: a lone operation leaves at once.
///
/// Each runtime that submits gets tasks and connections of its own, so one that is blocked or has
/// ended delays no other. They end when the `Batcher` is dropped.
pub struct Batcher<T: Transport> {
    transport: Arc<T>,
    limits: Limits,
    /// Read without writing anything that threads share.
    lanes: ArcSwap<Vec<(Id, Arc<Lane<T>>)>>,
    /// Held while `lanes` is replaced.
    editing: Mutex<()>,
}

type Job<T> = (<T as Transport>::Op, Answer<T>);

enum Answer<T: Transport> {
    Awaited(oneshot::Sender<Result<T::Reply>>),
    Callback(Box<dyn FnOnce(Result<T::Reply>) + Send>),
}

impl<T: Transport> Answer<T> {
    fn give(self, reply: Result<T::Reply>) {
        match self {
            Self::Awaited(sender) => drop(sender.send(reply)),
            Self::Callback(callback) => callback(reply),
        }
    }
}

/// One runtime's queue.
struct Lane<T: Transport>(Mutex<LaneState<T>>);

struct LaneState<T: Transport> {
    jobs: VecDeque<Job<T>>,
    /// By worker. The first idle one is woken, so a light load uses one connection.
    idle: Vec<Option<Waker>>,
    /// A worker has been woken and has not yet taken its batch.
    summoned: bool,
    /// How many callers have been answered and may be about to ask again.
    expected: usize,
    /// How many operations the workers have in hand.
    taken: usize,
    /// Rises with each failed batch. Connections from an earlier epoch are discarded.
    epoch: u64,
    closed: bool,
}

impl<T: Transport> Batcher<T> {
    /// Makes a batcher. It connects when the first operation is submitted.
    pub fn new(transport: T, limits: Limits) -> Self {
        Self {
            transport: Arc::new(transport),
            limits,
            lanes: ArcSwap::default(),
            editing: Mutex::new(()),
        }
    }

    /// The transport that it sends through.
    pub fn transport(&self) -> &Arc<T> {
        &self.transport
    }

    /// Queues the operation now, for the current runtime or else the library's, and gives its
    /// answer. If the future is dropped before the batch is formed, the operation is not sent.
    pub fn submit(&self, op: T::Op) -> impl Future<Output = Result<T::Reply>> + Send + use<T> {
        self.submit_on(&current_runtime(), op)
    }

    /// Queues the operation, and calls `then` with its answer. If the runtime ends first, `then`
    /// is dropped instead.
    pub fn submit_then(&self, op: T::Op, then: impl FnOnce(Result<T::Reply>) + Send + 'static) {
        self.submit_then_on(&current_runtime(), op, then);
    }

    /// As [`submit_then`](Self::submit_then), through the given runtime's connections.
    pub fn submit_then_on(
        &self,
        runtime: &Handle,
        op: T::Op,
        then: impl FnOnce(Result<T::Reply>) + Send + 'static,
    ) {
        self.push(runtime, (op, Answer::Callback(Box::new(then))));
    }

    /// As [`submit`](Self::submit), through the given runtime's connections.
    pub fn submit_on(
        &self,
        runtime: &Handle,
        op: T::Op,
    ) -> impl Future<Output = Result<T::Reply>> + Send + use<T> {
        let (answer, reply) = oneshot::channel();
        self.push(runtime, (op, Answer::Awaited(answer)));
        reply.map(|reply| {
            reply.unwrap_or_else(|_| Err(Error::unavailable("the request ended without an answer")))
        })
    }

    /// Ends every task and connection. A later operation opens new ones.
    pub fn disconnect(&self) {
        let editing = self.editing.lock();
        let lanes = self.lanes.swap(Arc::default());
        drop(editing);
        lanes.iter().for_each(|(_, lane)| lane.close());
    }

    fn push(&self, runtime: &Handle, job: Job<T>) {
        let refused = match self.lanes.load().iter().find(|(id, _)| *id == runtime.id()) {
            Some((_, lane)) => lane.push(job),
            None => Some(job),
        };
        // A new lane is closed too if its runtime has ended, and the job is then dropped.
        refused.and_then(|job| self.open_lane(runtime).push(job));
    }

    fn open_lane(&self, runtime: &Handle) -> Arc<Lane<T>> {
        let editing = self.editing.lock();
        let mut lanes = Vec::clone(&self.lanes.load());
        lanes.retain(|(_, lane)| !lane.0.lock().closed);
        if let Some((_, lane)) = lanes.iter().find(|(id, _)| *id == runtime.id()) {
            return lane.clone();
        }
        let workers = self.limits.in_flight.max(1);
        let lane = Arc::new(Lane(Mutex::new(LaneState {
            jobs: VecDeque::new(),
            idle: vec![None; workers],
            summoned: false,
            expected: 0,
            taken: 0,
            epoch: 0,
            closed: false,
        })));
        lanes.push((runtime.id(), lane.clone()));
        self.lanes.store(Arc::new(lanes));
        drop(editing);
        for index in 0..workers {
            let (transport, limits) = (self.transport.clone(), self.limits);
            runtime.spawn(Worker { lane: lane.clone(), transport, limits, index }.run());
        }
        lane
    }
}

fn current_runtime() -> Handle {
    Handle::try_current().unwrap_or_else(|_| Host::library().runtime().clone())
}

impl<T: Transport> Drop for Batcher<T> {
    fn drop(&mut self) {
        self.disconnect();
    }
}

impl<T: Transport> Lane<T> {
    /// Gives the job back if the lane has closed.
    fn push(&self, job: Job<T>) -> Option<Job<T>> {
        let mut state = self.0.lock();
        if state.closed {
            return Some(job);
        }
        state.jobs.push_back(job);
        let waker = state.summon();
        drop(state);
        waker.into_iter().for_each(Waker::wake);
        None
    }

    fn close(&self) {
        let mut state = self.0.lock();
        state.closed = true;
        let jobs = std::mem::take(&mut state.jobs);
        let idle = std::mem::take(&mut state.idle);
        drop((state, jobs));
        idle.into_iter().flatten().for_each(Waker::wake);
    }
}

impl<T: Transport> LaneState<T> {
    fn summon(&mut self) -> Option<Waker> {
        if self.summoned || self.jobs.is_empty() {
            return None;
        }
        let waker = self.idle.iter_mut().find_map(Option::take);
        self.summoned = waker.is_some();
        waker
    }

    fn answered(&mut self, ops: usize, succeeded: bool) {
        self.taken -= ops;
        self.expected += ops;
        self.epoch += u64::from(!succeeded);
    }

    /// Moves the next batch into `ops` and `answers`.
    fn take(&mut self, limit: usize, ops: &mut Vec<T::Op>, answers: &mut Vec<Answer<T>>) {
        // Were a crowd to travel as one batch, the client and the server would work in turns.
        let share = (self.jobs.len().max(self.expected) + self.taken).div_ceil(self.idle.len());
        let most = share.max(SMALLEST_SHARE).min(limit);
        let mut names = HashSet::with_hasher(foldhash::fast::FixedState::default());
        let mut deferred = Vec::new();
        while ops.len() < most
            && deferred.len() < most
            && let Some((op, answer)) = self.jobs.pop_front()
        {
            if matches!(&answer, Answer::Awaited(sender) if sender.is_closed()) {
                continue;
            }
            if T::once_per_batch(&op).is_some_and(|name| !names.insert(name.to_owned())) {
                deferred.push((op, answer));
            } else {
                ops.push(op);
                answers.push(answer);
            }
        }
        deferred.into_iter().rev().for_each(|job| self.jobs.push_front(job));
        self.taken += ops.len();
        self.expected = self.expected.saturating_sub(ops.len());
    }
}

struct Worker<T: Transport> {
    lane: Arc<Lane<T>>,
    transport: Arc<T>,
    limits: Limits,
    index: usize,
}

impl<T: Transport> Worker<T> {
    async fn run(self) {
        let (mut ops, mut answers) = (Vec::new(), Vec::new());
        let (mut connection, mut opened_in) = (None, 0);
        while let Some(epoch) = self.next_batch(&mut ops, &mut answers).await {
            if ops.is_empty() {
                continue;
            }
            if std::mem::replace(&mut opened_in, epoch) != epoch {
                connection = None;
            }
            let replies = self.exchange(&mut connection, &ops).await;
            self.lane.0.lock().answered(ops.len(), replies.is_ok());
            match replies {
                Ok(replies) => {
                    for (answer, reply) in answers.drain(..).zip(replies) {
                        answer.give(reply);
                    }
                }
                Err(error) => {
                    connection = None;

                    for answer in answers.drain(..) {
                        answer.give(Err(error.clone()));
                    }
                }
            }
            ops.clear();
        }
    }

    /// Waits for a batch and gives the lane's epoch, or `None` once the lane has closed.
    async fn next_batch(&self, ops: &mut Vec<T::Op>, answers: &mut Vec<Answer<T>>) -> Option<u64> {
        let early = poll_fn(|cx| {
            let mut state = self.lane.0.lock();
            if state.closed {
                return Poll::Ready(None);
            }
            state.summoned = !state.jobs.is_empty();
            state.idle[self.index] = (!state.summoned).then(|| cx.waker().clone());
            match state.jobs.len() {
                0 => Poll::Pending,
                jobs => Poll::Ready(Some(jobs).filter(|jobs| jobs + CROWD <= state.expected)),
            }
        });
        // The first of a crowd would otherwise take up the connections, with one operation each.
        let early = early.await;
        if early.is_some() {
            requeue().await;
        }
        let mut state = self.lane.0.lock();
        if state.closed {
            return None;
        }
        if early.is_some_and(|jobs| state.jobs.len() <= jobs) {
            state.expected = 0;
        }
        state.take(self.limits.batch, ops, answers);
        state.summoned = false;
        let (epoch, helper) = (state.epoch, state.summon());
        drop(state);
        helper.into_iter().for_each(Waker::wake);
        Some(epoch)
    }

    async fn exchange(
        &self,
        connection: &mut Option<T::Connection>,
        ops: &[T::Op],
    ) -> Result<Vec<Result<T::Reply>>> {
        let limit = self.limits.timeout;
        let connection = match connection {
            Some(open) => open,
            None => {
                let opened = crate::time::within(limit, self.transport.connect()).await;
                connection.insert(opened.map_err(Error::unsent)?)
            }
        };
        crate::time::within(limit, self.transport.send(connection, ops)).await
    }
}

/// A worker ends early only with its runtime, and then nothing would serve the lane.
impl<T: Transport> Drop for Worker<T> {
    fn drop(&mut self) {
        self.lane.close();
    }
}

/// Goes to the back of the runtime's queue. After tokio's `yield_now`, no other thread could take
/// this task, so one that blocked this thread would stall the lane.
async fn requeue() {
    let mut queued = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut queued, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
