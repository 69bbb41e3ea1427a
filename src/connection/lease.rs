use super::{duplex::Connection, handle::Handle};
use crate::{
    Error, ErrorKind, Result,
    error::ByteSize,
    memory::{Access, Extent, Region},
    proto::transfer::{Keys, Ticket},
};
use std::{fmt, ops::RangeBounds};

const LONGEST: u64 = Keys::STRIDE * Keys::MOST as u64;

/// A range of a [`Region`] that the peer of one connection may read or write, from
/// [`Connection::lend`]. It keeps that connection open.
///
/// Dropping it starts what [`reclaim`](Self::reclaim) waits for.
#[must_use = "dropping it reclaims it"]
pub struct Lease {
    handle: Handle,
    ticket: Ticket,
}

impl Connection {
    /// Lets the peer read or write a range of `region` in place, until the [`Lease`] is reclaimed. Send
    /// it the lease's [ticket](Lease::ticket).
    ///
    /// It makes no system call and sends nothing. It waits only while an earlier lease or transfer of
    /// those bytes is ending. Leases and transfers may overlap each other.
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// use verbline::transfer::Access;
    /// let region = device.alloc_region(1 << 20)?;
    /// let lease = server.lend(&region, 4096..8192, Access::READ | Access::WRITE).await?;
    /// server.send_copy(&lease.ticket().to_bytes()).await?;
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// `OutOfBounds`; `Busy` if the program has borrowed bytes that it must not share; `InvalidInput`
    /// for `WRITE` on a read-only region; `Unsupported` for `ATOMIC`; `TooLarge` above 1 TiB;
    /// `ForeignBuffer` for another device's region; or what broke the connection.
    ///
    /// # Cancel safety
    /// Cancelling lends nothing.
    pub async fn lend(
        &self,
        region: &Region,
        range: impl RangeBounds<usize>,
        access: Access,
    ) -> Result<Lease> {
        let (handle, range) = (self.handle(), region.resolve(range));
        handle.check_region(region)?;
        if access.contains(Access::ATOMIC) {
            let message = "a lease allows reads and writes. For atomics, open a `Window`";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let (len, range) = (range.len(), range.start as u64..range.end as u64);
        let claim =
            region.claim(Extent::Range(range.clone()), access.contains(Access::WRITE)).await?;
        if len as u64 > LONGEST {
            let message = format!("cannot lend {}: lend it in parts of up to 1 TiB", ByteSize(len));
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        let ticket = handle.with(|session, _| session.lend(claim, range, access))?;
        Ok(Lease { handle: handle.clone(), ticket })
    }

    /// The value of the next transfer of the peer's that was made to
    /// [`notify`](crate::transfer::Transfer::notify). All of its bytes are in place. `None` means that the
    /// peer has closed the connection.
    ///
    /// Notifications come in the order in which their transfers finished, apart from messages. Once
    /// 65,536 are unread, the peer's further ones wait.
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// # use verbline::transfer::{Access, Pages};
    /// # let (ours, theirs) = (device.alloc_region(64)?, device.alloc_region(64)?);
    /// # let lease = server.lend(&theirs, .., Access::WRITE).await?;
    /// client.write(&lease.ticket(), &ours, &Pages::contiguous(0..64, 0)?).notify(7).await?;
    /// assert_eq!(server.notification().await?, Some(7));
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// What broke the connection, after the notifications before it.
    ///
    /// # Cancel safety
    /// Cancelling loses no notification.
    pub fn notification(&self) -> impl Future<Output = Result<Option<u64>>> + Send {
        self.handle().until(|session, env| session.notification(env))
    }
}

impl Lease {
    /// What the peer needs in order to use it.
    pub fn ticket(&self) -> Ticket {
        self.ticket
    }

    /// Ends it, and waits until nothing more can land in it or be read from it. The peer's transfers to
    /// it that have not finished fail with `RemoteAccess`. The connection and all others go on.
    ///
    /// If a card has served it, this takes a round trip, and 100 ms if the peer does not answer.
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// # use verbline::transfer::{Access, Pages};
    /// # let (ours, theirs) = (device.alloc_region(64)?, device.alloc_region(64)?);
    /// let lease = server.lend(&theirs, .., Access::WRITE).await?;
    /// lease.reclaim().await;
    /// theirs.bytes_mut(..).await?.fill(0);
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Cancel safety
    /// Cancelling is like dropping it.
    pub async fn reclaim(self) {
        let (handle, lease, mut is_revoked) = (&self.handle, self.ticket.lease, false);
        let reclaimed = handle.until(|session, env| {
            if !std::mem::replace(&mut is_revoked, true) {
                session.revoke(env, lease);
            }
            session.is_reclaimed(env, lease).then_some(())
        });
        reclaimed.await
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.handle.release(|session, env| session.revoke(env, self.ticket.lease));
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Ticket { len, access, .. } = self.ticket;
        f.debug_struct("Lease").field("len", &len).field("access", &access).finish()
    }
}
