//! dlock's own rows, which are the same on every backend.

use super::{Client, Peer, Result, Role, Section, async_trait, key_name};
use dlock::Locker;
use futures_util::future::BoxFuture;
use std::rc::Rc;

#[derive(Clone, Copy)]
enum Interface {
    Release,
    Drop,
    Run,
    Macro,
}

struct Dlock {
    locks: Locker,
    interface: Interface,
}

pub(super) type Connect = Rc<dyn Fn() -> BoxFuture<'static, dlock::Result<Locker>>>;

pub(super) fn to_url(url: String) -> Connect {
    Rc::new(move || {
        let url = url.clone();
        Box::pin(async move { dlock::connect(&url).await })
    })
}

/// One row for each way of taking a lock.
pub(super) fn peers(connect: &Connect) -> Vec<Peer> {
    let peer = |(name, role, interface)| {
        let connect = connect.clone();
        Peer::new(name, role, move || {
            let locks = connect();
            async move { Ok(Dlock { locks: locks.await?, interface }) }
        })
    };
    let rows = [
        ("dlock", Role::Subject, Interface::Release),
        ("dlock, dropped guard", Role::Interface, Interface::Drop),
        ("dlock, run", Role::Interface, Interface::Run),
        ("dlock, macro", Role::Interface, Interface::Macro),
    ];
    rows.map(peer).into()
}

impl Dlock {
    #[dlock::lock(locker = self.locks, prefix = "bench")]
    async fn attributed(&self, #[key] key: u64, section: &mut Section) -> dlock::Result<()> {
        section.run();
        Ok(())
    }
}

#[async_trait]
impl Client for Dlock {
    async fn cycle(&self, key: u64, section: &mut Section) -> Result<()> {
        let request = || self.locks.lock(key_name(key));
        match self.interface {
            Interface::Release => {
                let guard = request().await?;
                section.run();
                guard.release().await?;
            }
            Interface::Drop => {
                let _guard = request().await?;
                section.run();
            }
            Interface::Run => {
                let body = |_| async move {
                    section.run();
                    Ok::<_, dlock::Error>(())
                };
                request().run(body).await?;
            }
            Interface::Macro => self.attributed(key, section).await?,
        }
        Ok(())
    }

    async fn close(&self) {
        self.locks.shutdown().await;
    }
}
