//! The way to a peer's port: an address vector, and the address handle made from it.

use super::sys::{ibv_ah, ibv_ah_attr, ibv_create_ah, ibv_gid};
use super::{
    context::Context,
    gids,
    handle::{Owned, Plain},
    port::Port,
    snapshot::to_gid,
};
use crate::{
    Error, ErrorKind, Result,
    address::Gid,
    fabric::{Route, RouteTarget},
    info::GidKind,
};
use std::{io, sync::Arc};

pub(super) fn route(context: &Arc<Context>, target: &RouteTarget) -> Result<Route> {
    let port = Port::query(context, target.from.number)?.active()?;
    let mut from = target.from;
    if port.is_roce() && !same_version(port.gid(from.gid_index)?.gid, target.gid) {
        // A datagram queue pair is tied to no GID, so it can serve both versions of IP.
        let table = port.gids();
        from.gid_index = gids::best_towards(&table, target.gid.to_ip())
            .map_or(from.gid_index, |entry| entry.index);
    }
    let handle = create_handle(context, address_vector(&port, &RouteTarget { from, ..*target })?)?;
    let token = handle.as_ptr().expose_provenance();
    Ok(Route { target: *target, token, _owner: Box::new((handle, Arc::clone(context))) })
}

/// On RoCE this waits, for up to seconds, until the neighbour's Ethernet address is known.
pub(super) fn create_handle(context: &Context, mut vector: ibv_ah_attr) -> Result<Owned<ibv_ah>> {
    // SAFETY: the domain is live, and the handle is new.
    unsafe { Owned::new(ibv_create_ah(context.domain.as_ptr(), &mut vector)) }.map_err(|cause| {
        unreachable(context, &vector, &cause)
            .unwrap_or_else(|| context.error("make an address handle", cause))
    })
}

/// The error for a neighbour that was not found, if that is what `cause` means.
pub(super) fn unreachable(context: &Context, to: &ibv_ah_attr, cause: &io::Error) -> Option<Error> {
    let lost = matches!(
        cause.raw_os_error()?,
        libc::ETIMEDOUT | libc::EHOSTUNREACH | libc::ENETUNREACH | libc::ENODATA
    );
    lost.then(|| {
        let message = format!(
            "cannot reach {} from GID {} of {}: {cause}. Check that the peer's port is up, and \
             that both GIDs are on one network",
            to_gid(to.grh.dgid).to_ip(),
            to.grh.sgid_index,
            context.name
        );
        Error::new(ErrorKind::PeerLost, message)
    })
}

pub(super) fn address_vector(port: &Port<'_>, target: &RouteTarget) -> Result<ibv_ah_attr> {
    let RouteTarget { from, gid, lid, path } = *target;
    let source = port.gid(from.gid_index)?;
    let invalid = |reason: String| {
        Err(Error::new(
            ErrorKind::InvalidAddress,
            format!("{port} cannot reach the peer: {reason}"),
        ))
    };
    let has_gid = gid != Gid::UNSPECIFIED;
    if port.needs_grh() && !has_gid {
        return invalid("its address has no GID, which this port goes by".into());
    }
    if source.kind == GidKind::InfiniBand && lid.get() == 0 {
        return invalid(
            "its address has no LID, which InfiniBand goes by. It may be on RoCE".into(),
        );
    }
    if source.kind == GidKind::RoceV2 && !same_version(source.gid, gid) {
        return invalid(format!(
            "its GID is {} and this end's is {}. Choose GIDs of one IP version on both ends",
            gid.to_ip(),
            source.gid.to_ip()
        ));
    }
    let mut vector = ibv_ah_attr {
        dlid: lid.get(),
        sl: path.service_level,
        src_path_bits: path.path_bits,
        static_rate: path.static_rate,
        port_num: from.number,
        ..Plain::zeroed()
    };
    // A multicast GID never has the subnet's prefix either.
    if port.needs_grh() || has_gid && gid.to_bytes()[..8] != source.gid.to_bytes()[..8] {
        vector.is_global = 1;
        vector.grh.dgid = ibv_gid { raw: gid.to_bytes() };
        vector.grh.sgid_index = from.gid_index;
        // Some cards take a limit of 1 to mean that there is no header.
        vector.grh.hop_limit = path.hop_limit.max(2);
        vector.grh.traffic_class = path.traffic_class;
        vector.grh.flow_label = path.flow_label;
    }
    Ok(vector)
}

fn same_version(one: Gid, other: Gid) -> bool {
    one.to_ip().is_ipv4() == other.to_ip().is_ipv4()
}
