use super::{
    AddressHandle, Local, QueuePair, Ud,
    cm::{DEFAULT_TIMEOUT, OwnedId, deadline_after},
};
use crate::{
    Error, ErrorKind, Result,
    address::{Gid, Lid, Psn, QueuePairAddress, QueuePairNumber},
    fabric::{CmEvent, Path},
};
use std::net::IpAddr;

/// A queue pair's place in a multicast group, from [`QueuePair::join`]. Dropping it leaves the
/// group, although datagrams that are on their way may still arrive. A member that sends hears
/// itself.
#[derive(Debug)]
#[must_use = "dropping it leaves the group"]
pub struct Membership {
    pair: QueuePair<Ud>,
    group: QueuePairAddress,
    handle: AddressHandle,
    attached: bool,
    _joined: Option<OwnedId>,
}

impl Membership {
    /// The destination of datagrams to the group.
    pub fn address_handle(&self) -> &AddressHandle {
        &self.handle
    }

    /// The group's GID, LID and Q_Key.
    pub fn group(&self) -> &QueuePairAddress {
        &self.group
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        if self.attached {
            self.pair
                .handle
                .clean_up(|pair, io| pair.qp.detach(io, self.group.gid, self.group.lid));
        }
    }
}

impl QueuePair<Ud> {
    /// Joins the group with this IP address through the connection manager, which on InfiniBand
    /// asks the subnet administrator.
    ///
    /// ```
    #[doc = include_str!("example_group.txt")]
    /// let group = ud.join([239, 1, 2, 3].into()).await?;
    /// ud.send_to(device.pool().copy_from_slice(b"tick").await?, group.address_handle()).await?;
    /// assert_eq!(*ud.recv().await?, b"tick");
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// `Unsupported`; `InvalidAddress` unless it is a multicast address; `InvalidInput` if the
    /// queue pair's Q_Key is not the group's, which the default is on RoCE; `TimedOut` after 10 s.
    ///
    /// # Cancel safety
    /// Cancelling leaves the group.
    pub async fn join(&self, group: IpAddr) -> Result<Membership> {
        self.join_as(group, true).await
    }

    /// Like [`join`](Self::join), but only to send: the group's traffic does not come here.
    ///
    /// ```
    #[doc = include_str!("example_group.txt")]
    /// let group = ud.join_send_only([239, 1, 2, 4].into()).await?;
    /// ud.send_to(device.pool().copy_from_slice(b"tick").await?, group.address_handle()).await?;
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`join`](Self::join), with any Q_Key.
    ///
    /// # Cancel safety
    /// Cancelling leaves the group.
    pub async fn join_send_only(&self, group: IpAddr) -> Result<Membership> {
        self.join_as(group, false).await
    }

    /// Attaches to a group that was joined some other way, without telling the network.
    ///
    /// ```
    #[doc = include_str!("example_group.txt")]
    /// let member = ud.attach("ff0e::1:2".parse()?, Lid::new(0xc001)).await?;
    /// assert!(member.group().gid().is_multicast());
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// `Unsupported`, or `InvalidAddress` unless `gid` is a multicast one.
    ///
    /// # Cancel safety
    /// Cancelling changes nothing.
    pub async fn attach(&self, gid: Gid, lid: Lid) -> Result<Membership> {
        self.check_group(gid)?;
        let (number, psn) = (QueuePairNumber::new(u32::MAX), Psn::default());
        self.enter(
            QueuePairAddress { gid, lid, number, psn, ..self.handle.local.address },
            None,
            true,
            None,
        )
        .await
    }

    async fn join_as(&self, ip: IpAddr, listens: bool) -> Result<Membership> {
        self.check_group(ip.into())?;
        let id = self.handle.with(|_, io| io.cm().join(ip, !listens, DEFAULT_TIMEOUT))?;
        let (id, deadline) =
            (OwnedId::new(self.device().poller(), id), deadline_after(DEFAULT_TIMEOUT));
        let (group, path) = loop {
            if let CmEvent::Joined { group, path } = id.next(deadline, format!("join {ip}")).await?
            {
                break (group, path);
            }
        };
        if listens && group.qkey != self.handle.local.address.qkey {
            let (theirs, ours) = (group.qkey, self.handle.local.address.qkey);
            return Err(Error::invalid(format!(
                "cannot hear {ip}: its Q_Key is {theirs} and the queue pair's is {ours}. \
                 Build the queue pair with the group's"
            )));
        }
        self.enter(group, path, listens, Some(id)).await
    }

    async fn enter(
        &self,
        group: QueuePairAddress,
        path: Option<Path>,
        listens: bool,
        id: Option<OwnedId>,
    ) -> Result<Membership> {
        let from = Local { path: path.unwrap_or(self.handle.local.path), ..self.handle.local };
        let handle = AddressHandle::resolve(self.device(), &from, &group).await?;
        if listens {
            self.handle.with(|pair, io| pair.qp.attach(io, group.gid, group.lid))?;
        }
        Ok(Membership { pair: self.clone(), group, handle, attached: listens, _joined: id })
    }

    fn check_group(&self, gid: Gid) -> Result<()> {
        if !self.device().capabilities().multicast {
            return Err(Error::unsupported(self.device().name(), "multicast"));
        }
        if gid.is_multicast() {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::InvalidAddress,
            format!("{} is not a multicast address", gid.to_ip()),
        ))
    }
}
