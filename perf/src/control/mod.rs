//! The conversation beside the measured traffic.
//!
//! It opens with perftest's greeting, whose version field tells a verbline end from a stock one.
//! Two verbline ends go on in JSON frames; with a stock end, this one follows [`perftest::steps`].

mod channel;
mod key;
pub mod perftest;

pub use channel::{Channel, HungUp, News, card_ip, dial, until_listening, yield_now};
pub use key::Key;

use crate::{
    measure::Bandwidth,
    settings::{Settings, device::port_of, terms::Plan},
};
use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use key::KeyForm;
use perftest::{Moment, Step};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::time::Duration;
use verbline::{Device, ErrorKind, address::Mtu, info::FabricKind};

/// perftest reads its own version up to the NUL. Ours follows, and ends with the protocol's number.
const VERSION: &[u8; 16] = b"6.06\0verbline\0\0\x02";
const PAGE: u32 = 4096;
const LARGEST_PAGE: u32 = 1 << 20;
const CACHE_LINE: u32 = 64;
const LARGEST_FRAME: usize = 1 << 20;
const GREETING_PATIENCE: Duration = Duration::from_secs(10);
/// How long to wait for a peer that is on its way out.
const PARTING_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Frame<T> {
    Value(T),
    Failure(String),
}

/// The error with which a verbline peer gave up.
#[derive(Debug)]
struct PeerFailure(String);

impl std::fmt::Display for PeerFailure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the peer failed: {}", self.0)
    }
}

impl std::error::Error for PeerFailure {}

pub struct Control<'a> {
    settings: &'a Settings,
    pub channel: Channel,
    /// Whether the peer is a stock perftest.
    pub is_stock: bool,
    /// The smaller of the two ends'.
    pub mtu: Mtu,
    /// A stock peer spreads small one-sided requests over so many bytes.
    pub page: usize,
    key_form: KeyForm,
    keys: Vec<Key>,
}

impl<'a> Control<'a> {
    pub async fn greet(settings: &'a Settings, channel: Channel, device: &Device) -> Result<Self> {
        let flags = &settings.flags;
        let port = port_of(device)?;
        let key_form = match settings.goes_by_gid(port) {
            _ if settings.meets_by_cm() => KeyForm::Binary,
            false => KeyForm::Text,
            true => KeyForm::TextWithGid,
        };
        let second = settings.second_port(device)?.unwrap_or(port);
        let mtu = port.active_mtu.min(second.active_mtu).min(flags.mtu.unwrap_or(Mtu::MAX));
        let keys = vec![Key::default()];
        let mut control = Self { settings, channel, is_stock: true, mtu, page: 0, key_form, keys };
        control.channel.patience = Some(flags.timeout.min(GREETING_PATIENCE));
        control.swap_greetings().await?;
        control.channel.patience = Some(flags.timeout);
        match control.is_stock {
            true => control.check_stock_can_follow(device)?,
            false => control.compare_terms(device).await?,
        }
        Ok(control)
    }

    async fn swap_greetings(&mut self) -> Result<()> {
        const STRANGER: &str = "the peer is neither verbline-perf nor perftest";
        let version: [u8; 16] = self.swap(*VERSION).await?;
        ensure!(version[0].is_ascii_digit() && version[..3].contains(&b'.'), STRANGER);
        self.is_stock = version[..15] != VERSION[..15];
        if !self.is_stock && version != *VERSION {
            let (theirs, ours) = (version[15], VERSION[15]);
            bail!("the peer speaks protocol {theirs} and this end {ours}: use one version on both");
        }
        let page = u32::from_be_bytes(self.swap(PAGE.to_be_bytes()).await?);
        self.page = page.clamp(PAGE, LARGEST_PAGE) as usize;
        self.swap(CACHE_LINE.to_be_bytes()).await?;
        let code = (self.mtu.bytes() / 128).ilog2() as u8;
        let [code, _] = self.swap([b'0' + code, 0]).await?;
        ensure!((b'1'..=b'5').contains(&code), STRANGER);
        self.mtu = self.mtu.min(Mtu::new(128 << (code - b'0'))?);
        Ok(())
    }

    fn check_stock_can_follow(&self, device: &Device) -> Result<()> {
        let flags = &self.settings.flags;
        let obstacle = if device.fabric() != FabricKind::Verbs {
            format!("needs a card, and this end is on {}", device.name())
        } else if self.settings.is_protocol() {
            format!("has no twin of {}", self.settings.test.name)
        } else if flags.verify {
            "cannot take part in --verify".to_owned()
        } else if flags.path.multicast {
            "joins groups by another Q_Key than rdma_cm's, and so cannot take part in -g".to_owned()
        } else if flags.rdma_cm
            && self.settings.is_lossy()
            && self.settings.sends()
            && self.settings.peer_sends()
        {
            "has a handshake of its own for datagrams both ways: leave out -R".to_owned()
        } else if flags.output.report_per_port {
            "tells no figures for --report-per-port".to_owned()
        } else if flags.run_infinitely && flags.bidirectional {
            "tells nothing of its own direction in --run_infinitely: leave out -b".to_owned()
        } else if !flags.all && self.settings.sizes(self.mtu).len() > 1 {
            "takes one size, or -a".to_owned()
        } else {
            return Ok(());
        };
        bail!("the peer is a stock perftest, which {obstacle}")
    }

    async fn compare_terms(&mut self, device: &Device) -> Result<()> {
        let ours = self.settings.terms(device, self.mtu);
        let theirs = self.exchange(&ours).await?;
        match ours.iter().zip(&theirs).find(|(ours, theirs)| ours != theirs) {
            Some(((name, ours), (_, theirs))) => {
                bail!("the ends differ: {name} is {ours} here and {theirs} at the peer")
            }
            None => Ok(()),
        }
    }

    /// The settings of the run: this end's own, unless it only lends its memory to a verbline peer.
    pub async fn agree_on_plan(&mut self) -> Result<Settings> {
        let settings = self.settings;
        if !self.is_stock && settings.has_passive_end() {
            let theirs: Plan = self.exchange(&settings.plan(self.mtu)).await?;
            if settings.is_passive() {
                return settings.following(theirs);
            }
        }
        Ok(settings.clone())
    }

    /// Trades bytes as perftest does: the client writes first.
    async fn swap_bytes(&mut self, ours: &[u8]) -> Result<Vec<u8>> {
        if self.settings.is_client() {
            self.channel.write(ours).await;
            return self.channel.read(ours.len()).await;
        }
        let theirs = self.channel.read(ours.len()).await?;
        self.channel.write(ours).await;
        Ok(theirs)
    }

    async fn swap<const N: usize>(&mut self, ours: [u8; N]) -> Result<[u8; N]> {
        Ok(self.swap_bytes(&ours).await?.as_slice().try_into()?)
    }

    /// Trades a value with a verbline peer, which also makes each end wait for the other.
    pub async fn exchange<T: Serialize + DeserializeOwned>(&mut self, ours: &T) -> Result<T> {
        self.write_frame(&Frame::Value(ours)).await?;
        self.read_frame().await
    }

    async fn write_frame(&mut self, frame: &Frame<impl Serialize>) -> Result<()> {
        let json = serde_json::to_vec(frame)?;
        self.channel.write(&[&(json.len() as u32).to_be_bytes(), &json[..]].concat()).await;
        Ok(())
    }

    async fn read_frame<T: DeserializeOwned>(&mut self) -> Result<T> {
        const MALFORMED: &str = "the peer sent a malformed frame";
        let len = u32::from_be_bytes(self.channel.read(4).await?.as_slice().try_into()?) as usize;
        ensure!(len <= LARGEST_FRAME, MALFORMED);
        match serde_json::from_slice(&self.channel.read(len).await?).context(MALFORMED)? {
            Frame::Value(value) => Ok(value),
            Frame::Failure(reason) => Err(anyhow!(PeerFailure(reason))),
        }
    }

    pub async fn barrier(&mut self) -> Result<()> {
        match self.is_stock {
            true => self.swap_key(self.keys[0]).await.map(drop),
            false => self.exchange(&()).await,
        }
    }

    /// Trades the keys of all queue pairs with a stock peer.
    pub async fn swap_keys(&mut self, ours: Vec<Key>) -> Result<Vec<Key>> {
        let mut theirs = Vec::new();
        for key in &ours {
            theirs.push(self.swap_key(*key).await?);
        }
        self.keys = ours;
        Ok(theirs)
    }

    async fn swap_key(&mut self, ours: Key) -> Result<Key> {
        let bytes = ours.encode(self.key_form);
        debug_assert_eq!(bytes.len(), self.key_form.len());
        Key::decode(&self.swap_bytes(&bytes).await?, self.key_form).context(
            "the peer's key is malformed: give both ends the same test, flags and use of -x",
        )
    }

    /// Does what a stock peer does at `moment`. Gives its figures if it traded them for `ours`.
    pub async fn follow(&mut self, moment: Moment, ours: Bandwidth) -> Result<Option<Bandwidth>> {
        let mut theirs = None;
        for step in perftest::steps(self.settings, moment) {
            match step {
                Step::Barrier => self.barrier().await?,
                Step::Keys => _ = self.swap_keys(self.keys.clone()).await?,
                Step::Report => theirs = Some(self.swap_reports(ours).await?),
                Step::Done => {
                    self.barrier().await?;
                    if !self.settings.meets_by_cm() {
                        self.channel.write(b"done\0").await;
                    }
                    self.linger().await;
                }
                Step::Linger => self.linger().await,
            }
        }
        Ok(theirs)
    }

    /// Keeps the queue pairs until the peer has gone, as it may still await an acknowledgement.
    async fn linger(&mut self) {
        self.channel.patience = Some(PARTING_PATIENCE);
        let _ = self.channel.read(1).await;
    }

    async fn swap_reports(&mut self, ours: Bandwidth) -> Result<Bandwidth> {
        let unit = Bandwidth::unit(self.settings.flags.report_gbits);
        let size = u64::from_be_bytes(self.swap((ours.size as u64).to_be_bytes()).await?);
        let messages = u64::from_be_bytes(self.swap(ours.messages.to_be_bytes()).await?);
        let mut figures = [ours.peak_bytes() / unit, ours.average_bytes() / unit, ours.rate / 1e6];
        for figure in &mut figures {
            *figure = f64::from_be_bytes(self.swap(figure.to_be_bytes()).await?);
        }
        // The peer may count in another unit, so only the ratio of its bandwidths is used.
        let [peak, average, rate] = figures;
        let (size, rate) = (size as usize, rate * 1e6);
        Ok(Bandwidth { size, messages, lost: 0, rate, peak_rate: rate.max(rate * peak / average) })
    }

    /// Tells a verbline peer of `error`. If that only says that the peer has left, asks it why.
    pub async fn part(&mut self, error: Error) -> Error {
        use ErrorKind::{Closed, Disconnected, PeerLost, Rejected, RemoteAccess, RemoteOperation};
        if self.is_stock || error.is::<PeerFailure>() {
            return error;
        }
        self.channel.patience = Some(PARTING_PATIENCE);
        let kind = error.downcast_ref().map(verbline::Error::kind);
        if let Some(Closed | Disconnected | PeerLost | Rejected | RemoteAccess | RemoteOperation) =
            kind.or(error.is::<HungUp>().then_some(PeerLost))
        {
            let mut frame = self.read_frame::<serde::de::IgnoredAny>().await;
            if frame.is_ok() {
                frame = self.read_frame().await;
            }
            if let Err(cause) = frame
                && cause.is::<PeerFailure>()
            {
                return cause;
            }
        }
        let _ = self.write_frame(&Frame::<()>::Failure(format!("{error:#}"))).await;
        error
    }
}
