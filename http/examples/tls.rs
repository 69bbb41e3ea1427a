//! HTTP/2 over rustls over verbline. verbline itself encrypts nothing.

use http_body_util::{BodyExt, Full};
use hyper::{
    Request, Response,
    body::{Bytes, Incoming},
    client, server,
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use std::sync::Arc;
use tokio_rustls::{
    TlsAcceptor, TlsConnector,
    rustls::{ClientConfig, RootCertStore, ServerConfig, crypto::ring, pki_types::PrivateKeyDer},
};
use verbline::Device;
use verbline_http::{Listener, Socket};

type Outcome = Result<(), Box<dyn std::error::Error + Send + Sync>>;

async fn shout(request: Request<Incoming>) -> hyper::Result<Response<Full<Bytes>>> {
    let body = request.into_body().collect().await?.to_bytes();
    Ok(Response::new(body.to_ascii_uppercase().into()))
}

async fn serve(socket: Socket, tls: TlsAcceptor) -> Outcome {
    let socket = TokioIo::new(tls.accept(socket).await?);
    let http = server::conn::http2::Builder::new(TokioExecutor::new());
    Ok(http.serve_connection(socket, service_fn(shout)).await?)
}

#[tokio::main]
async fn main() -> Outcome {
    // A real server loads its certificate, and a real client its roots.
    let identity = rcgen::generate_simple_self_signed(["localhost".into()])?;
    let key = PrivateKeyDer::try_from(identity.signing_key.serialize_der())?;
    let chain = vec![identity.cert.der().clone()];
    let mut roots = RootCertStore::empty();
    roots.add(identity.cert.der().clone())?;

    #[allow(deprecated, reason = "ring builds quickly; aws-lc-rs adds post-quantum key exchange")]
    let provider = Arc::new(ring::default_provider());
    let config = ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?;
    let config = config.with_no_client_auth().with_single_cert(chain, key)?;
    let acceptor = TlsAcceptor::from(Arc::new(config));
    let listener = Listener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            tokio::spawn(serve(socket, acceptor.clone()));
        }
    });

    let config =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let config = config.with_root_certificates(roots).with_no_client_auth();
    let socket = Socket::from(Device::open_default()?.connect(address).await?);
    let path = socket.peer().path;
    let socket = TlsConnector::from(Arc::new(config)).connect("localhost".try_into()?, socket);
    let (mut sender, connection) =
        client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(socket.await?)).await?;
    tokio::spawn(connection);

    let text = "a secret ".repeat(50_000);
    let request = Request::post("https://localhost/").body(Full::<Bytes>::from(text.clone()))?;
    let body = sender.send_request(request).await?.collect().await?.to_bytes();
    assert!(body == text.to_ascii_uppercase());
    println!("{} bytes came back encrypted over {path}", body.len());
    Ok(())
}

#[test]
fn an_encrypted_request_gets_its_reply() -> Outcome {
    main()
}
