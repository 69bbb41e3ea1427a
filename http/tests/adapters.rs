//! axum, tonic and hyper's client, between `VERBLINE_DEVICE` and `VERBLINE_TEST_PEER_DEVICE`.

#[path = "support/grpc.rs"]
mod grpc;

use axum::{
    Router,
    extract::{ConnectInfo, DefaultBodyLimit},
    routing::{get, post},
    serve::ListenerExt,
};
use bytes::Bytes;
use futures::future::try_join_all;
use http_body_util::{BodyExt, Full};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use std::{env, net::SocketAddr, sync::Arc, time::Duration};
use tokio::sync::{Barrier, oneshot};
use tonic::transport::{Endpoint, Server};
use verbline::{Device, info::FabricKind};
use verbline_http::{Connector, Listener, Peer};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

struct Site {
    connector: Connector,
    uri: String,
    /// What the connections should take.
    fabric: FabricKind,
}

fn run(test: impl AsyncFnOnce(Listener, Site) -> Outcome) {
    let whole = async {
        let near = Device::open_default()?;
        let far = env::var("VERBLINE_TEST_PEER_DEVICE");
        let far = far.map_or_else(|_| Device::open_default(), |name| Device::open(&name))?;
        let listener = Listener::from(far.listen("127.0.0.1:0").await?);
        let address = listener.local_addr()?;
        let fabric = near.connect(address).await?.path().fabric;
        // A device that was asked for by name is the one that is tested.
        assert!(fabric == near.fabric() || env::var_os("VERBLINE_DEVICE").is_none());
        drop(listener.accept().await?);
        let (connector, uri) = (near.connection().into(), format!("http://{address}"));
        test(listener, Site { connector, uri, fabric }).await
    };
    let limited = async { tokio::time::timeout(Duration::from_secs(180), whole).await };
    tokio::runtime::Runtime::new().unwrap().block_on(limited).expect("the test hangs").unwrap();
}

fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

impl Site {
    fn client(&self) -> Client<Connector, Full<Bytes>> {
        Client::builder(TokioExecutor::new()).build(self.connector.clone())
    }

    async fn get(&self) -> Outcome<Bytes> {
        Ok(self.client().get(self.uri.parse()?).await?.collect().await?.to_bytes())
    }

    async fn channel(&self) -> Outcome<tonic::transport::Channel> {
        let endpoint = Endpoint::from_shared(self.uri.clone())?;
        Ok(endpoint.connect_with_connector(self.connector.clone()).await?)
    }
}

fn bodies() -> impl Iterator<Item = Bytes> {
    let sizes = (0..=20).flat_map(|shift| [(1 << shift) - 1, 1 << shift]);
    sizes.map(|len| pattern(len as u64, len).into())
}

#[test]
fn axum_echoes_bodies_of_all_sizes_to_hypers_client() {
    run(async |listener, site| {
        let app = Router::new().route("/", post(async |body: Bytes| body));
        tokio::spawn(axum::serve(listener, app.layer(DefaultBodyLimit::disable())).into_future());
        let client = site.client();
        for body in bodies() {
            let request = http::Request::post(&site.uri).body(body.clone().into())?;
            let response = client.request(request).await?;
            assert_eq!(response.extensions().get::<Peer>().unwrap().path.fabric, site.fabric);
            assert!(response.collect().await?.to_bytes() == body, "{} bytes", body.len());
        }
        Ok(())
    });
}

#[test]
fn an_axum_handler_gets_the_peers_address_and_path() {
    run(async |listener, site| {
        let describe = async |ConnectInfo(peer): ConnectInfo<Peer>| {
            format!("{} {}", peer.address.ip().is_unspecified(), peer.path.fabric)
        };
        let app = Router::new().route("/", get(describe));
        let service = app.into_make_service_with_connect_info::<Peer>();
        tokio::spawn(axum::serve(listener, service).into_future());
        assert_eq!(site.get().await?, format!("false {}", site.fabric));
        Ok(())
    });
}

#[test]
fn an_axum_handler_that_asks_for_a_socket_address_gets_the_callers() {
    run(async |listener, mut site| {
        let describe = async |ConnectInfo(peer): ConnectInfo<SocketAddr>| peer.to_string();
        let app = Router::new().route("/", get(describe));
        let service = app.into_make_service_with_connect_info::<SocketAddr>();
        tokio::spawn(axum::serve(listener.tap_io(|_| ()), service).into_future());
        let socket = tower::Service::call(&mut site.connector, site.uri.parse()?).await?;
        let own = socket.inner().connection().local_addr().unwrap();
        let (mut sender, connection) = hyper::client::conn::http1::handshake(socket).await?;
        tokio::spawn(connection);
        let response = sender.send_request(http::Request::new(String::new())).await?;
        assert_eq!(response.collect().await?.to_bytes(), own.to_string());
        Ok(())
    });
}

/// A handler that meets the test twice: once it has started, and before it replies.
async fn slow_reply(meeting: Arc<Barrier>) -> Bytes {
    meeting.wait().await;
    meeting.wait().await;
    pattern(0, 300_000).into()
}

/// Stops a server while `request` is in its handler. Both must then end well.
async fn stop_during(
    request: impl Future<Output = Outcome<Bytes>>,
    meeting: &Barrier,
    stop: oneshot::Sender<()>,
    serving: &tokio::task::JoinHandle<impl Sized>,
) -> Outcome {
    let stopping = async {
        meeting.wait().await;
        drop(stop);
        tokio::time::sleep(Duration::from_millis(50)).await;
        assert!(!serving.is_finished());
        meeting.wait().await;
    };
    assert!(futures::join!(request, stopping).0? == pattern(0, 300_000));
    Ok(())
}

#[test]
fn axum_shuts_down_gracefully() {
    run(async |listener, site| {
        let (meeting, (stop, stopped)) = (Arc::new(Barrier::new(2)), oneshot::channel());
        let shared = meeting.clone();
        let app = Router::new().route("/", get(|| slow_reply(shared)));
        let serve = axum::serve(listener, app).with_graceful_shutdown(async { _ = stopped.await });
        let serving = tokio::spawn(serve.into_future());
        stop_during(site.get(), &meeting, stop, &serving).await?;
        serving.await??;
        assert!(site.get().await.is_err());
        Ok(())
    });
}

#[test]
fn tonic_echoes_to_many_callers_at_once() {
    run(async |listener, site| {
        let echo = grpc::service(async |request| request.into_inner());
        tokio::spawn(Server::builder().serve_with_incoming(echo, listener));
        let channel = site.channel().await?;
        let replies = try_join_all(bodies().map(|body| grpc::call(channel.clone(), body))).await?;
        assert!(replies.into_iter().eq(bodies()));
        Ok(())
    });
}

#[test]
fn a_tonic_handler_gets_the_addresses_as_on_tcp() {
    run(async |listener, site| {
        let describe = grpc::service(async |request| {
            format!("http://{} {}", request.local_addr().unwrap(), request.remote_addr().is_some())
                .into()
        });
        tokio::spawn(Server::builder().serve_with_incoming(describe, listener));
        let reply = grpc::call(site.channel().await?, Bytes::new()).await?;
        assert_eq!(reply, format!("{} true", site.uri));
        Ok(())
    });
}

#[test]
fn a_tonic_handler_gets_the_path_on_request() {
    run(async |listener, site| {
        let describe = grpc::service(async |request| {
            request.extensions().get::<Peer>().unwrap().path.fabric.to_string().into()
        });
        tokio::spawn(Server::builder().serve_with_incoming(describe, listener.with_peers()));
        assert_eq!(grpc::call(site.channel().await?, Bytes::new()).await?, site.fabric.to_string());
        Ok(())
    });
}

#[test]
fn tonic_shuts_down_gracefully() {
    run(async |listener, site| {
        let (meeting, (stop, stopped)) = (Arc::new(Barrier::new(2)), oneshot::channel());
        let shared = meeting.clone();
        let slow = grpc::service(move |_| slow_reply(shared.clone()));
        let signal = async { _ = stopped.await };
        let serving =
            tokio::spawn(Server::builder().serve_with_incoming_shutdown(slow, listener, signal));
        let channel = site.channel().await?;
        let request = async { Ok(grpc::call(channel.clone(), Bytes::new()).await?) };
        stop_during(request, &meeting, stop, &serving).await?;
        serving.await??;
        assert!(grpc::call(channel, Bytes::new()).await.is_err());
        Ok(())
    });
}
