//! Regions, leases and transfers.

mod ending;
mod moving;
mod processes;
mod refusals;

use crate::support::*;
use verbline::{Connection, info::FabricKind};

/// Whether the cards themselves carry this connection's transfers.
fn has_rails(connection: &Connection) -> bool {
    let has = connection.device().capabilities();
    connection.path().fabric == FabricKind::Verbs && has.memory_windows && has.connect_by_address
}

/// The two ends, with their rail up if they can have one.
async fn connections() -> Outcome<(Connection, Connection)> {
    let (near, far) = Ends::open().connections().await?;
    open_rails(&near, &far, has_rails(&near).into()).await?;
    Ok((near, far))
}
