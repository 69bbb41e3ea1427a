//! Misuse that the types forbid.
//!
//! Each case has a twin that differs only by the mistake and compiles, so none fails by accident.

macro_rules! example {
    ($attributes:expr, $body:literal) => {
        concat!(
            "```",
            $attributes,
            "\nuse verbline::{memory::*, queue::*};
async fn case(
    rc: QueuePair<Rc>, uc: QueuePair<Uc>, ud: QueuePair<Ud>, to: AddressHandle, pool: Pool,
    mut buffer: Buffer, mut frozen: SharedBuffer, window: Window, remote: RemoteWindow,
) -> verbline::Result<()> {\n",
            $body,
            "\nOk(()) }\n```"
        )
    };
}

macro_rules! forbidden {
    ($($name:ident: $code:ident, $wrong:literal, $right:literal;)+) => {$(
        #[doc = example!(concat!("compile_fail,", stringify!($code)), $wrong)]
        #[doc = example!("no_run", $right)]
        mod $name {}
    )+};
}

// A buffer has one owner.
forbidden! {
    using_a_buffer_that_is_being_sent: E0382,
        "let send = rc.send(buffer); buffer[0] = 1;",
        "let send = rc.send(buffer); send.await?[0] = 1;";
    reading_a_buffer_that_is_being_received_into: E0382,
        "let receive = rc.recv_into(buffer); buffer.len();",
        "let receive = rc.recv_into(buffer); receive.await?.len();";
    keeping_a_slice_of_a_posted_buffer: E0505,
        "let kept = &buffer[..]; rc.read(buffer, remote).await?; kept.len();",
        "let kept = buffer.to_vec(); rc.read(buffer, remote).await?; kept.len();";
    posting_a_borrowed_buffer: E0277,
        "rc.send(&buffer).await?;",
        "rc.send(buffer).await?;";
    posting_unregistered_memory: E0277,
        "rc.send(vec![1u8]).await?;",
        "rc.send(pool.register(vec![1u8])?).await?;";
    registering_borrowed_memory: E0597,
        "let mut bytes = [1u8]; pool.register(&mut bytes)?;",
        "let mut bytes = [1u8]; pool.register(bytes)?;";
    registering_memory_that_cannot_change_threads: E0277,
        "pool.register_read_only(std::rc::Rc::<[u8]>::from([1]))?;",
        "pool.register_read_only(std::sync::Arc::<[u8]>::from([1]))?;";
    cloning_a_writable_buffer: E0599,
        "let twin: Buffer = buffer.clone();",
        "let twin: SharedBuffer = frozen.clone();";
    lengthening_a_buffer_over_stale_bytes: E0133,
        "bytes::BufMut::advance_mut(&mut buffer, 8);",
        "bytes::BufMut::put_bytes(&mut buffer, 0, 8);";
    posting_a_type_of_ones_own: E0277,
        "struct Own; impl Gather for Own {}",
        "struct Own; impl Unpin for Own {}";
    calling_a_sealed_traits_method: E0624,
        "fn len(buffers: impl Gather) { buffers.byte_len(); }",
        "fn len(buffers: BufferList) { buffers.total_len(); }";
}

// Nothing writes into what is shared.
forbidden! {
    writing_a_frozen_buffer: E0594,
        "frozen[0] = 1;",
        "buffer[0] = 1;";
    receiving_into_a_frozen_buffer: E0277,
        "rc.recv_into(frozen).await?;",
        "rc.recv_into(buffer).await?;";
    receiving_into_a_list_with_a_frozen_part: E0277,
        "rc.recv_into((buffer, frozen)).await?;",
        "rc.send((buffer, frozen)).await?;";
    reading_into_a_frozen_buffer: E0277,
        "rc.read(frozen, remote).await?;",
        "rc.write(frozen, remote).await?;";
    opening_a_frozen_buffer_to_peers: E0308,
        "pool.open_window(frozen, Access::WRITE)?;",
        "pool.open_window(buffer, Access::WRITE)?;";
}

// Safe code cannot race a peer.
forbidden! {
    using_a_buffer_that_is_open_to_peers: E0382,
        "let open = pool.open_window(buffer, Access::WRITE)?; buffer.len();",
        "let open = pool.open_window(buffer, Access::WRITE)?; open.revoke().await?.len();";
    a_reference_into_an_open_window: E0308,
        "let bytes: &[u8] = &window;",
        "let bytes: &[u8] = &window.revoke().await?;";
    keeping_a_word_of_a_revoked_window: E0505,
        "let word = window.atomic_u64(0)?; window.revoke().await?; word.as_ptr();",
        "let word = window.atomic_u64(0)?; word.as_ptr(); window.revoke().await?;";
    sending_from_an_open_window: E0277,
        "rc.send(window).await?;",
        "rc.send(window.revoke().await?).await?;";
}

// A transport has only its own operations.
forbidden! {
    a_read_on_uc: E0277,
        "uc.post(Read::new(buffer, remote)).await?;",
        "rc.post(Read::new(buffer, remote)).await?;";
    an_atomic_on_uc: E0277,
        "uc.post(Atomic::fetch_add(buffer, remote, 1)).await?;",
        "rc.post(Atomic::fetch_add(buffer, remote, 1)).await?;";
    a_datagram_with_no_destination: E0277,
        "ud.post(buffer).await?;",
        "ud.post(Datagram::new(buffer, &to)).await?;";
    a_datagram_on_rc: E0277,
        "rc.post(Datagram::new(buffer, &to)).await?;",
        "rc.post(Message::new(buffer)).await?;";
    connecting_ud: E0599,
        "ud.connect(&uc.address()).await?;",
        "uc.connect(&uc.address()).await?;";
    the_source_of_a_connected_message: E0599,
        "rc.recv().await?.source();",
        "ud.recv().await?.source();";
    multicast_on_rc: E0599,
        "rc.join([239, 1, 2, 3].into()).await?;",
        "ud.join([239, 1, 2, 3].into()).await?;";
    listening_for_uc: E0277,
        "CmListener::<Uc>::bind(uc.device(), \"[::]:0\").await?;",
        "CmListener::<Rc>::bind(uc.device(), \"[::]:0\").await?;";
    a_shared_queue_of_another_transport: E0308,
        "let shared = ud.device().shared_receive_queue::<Ud>(8, 8)?;
         ud.device().queue_pair::<Rc>().shared_receives(&shared);",
        "let shared = ud.device().shared_receive_queue::<Ud>(8, 8)?;
         ud.device().queue_pair::<Ud>().shared_receives(&shared);";
}

// Keys and numbers do not mix.
forbidden! {
    a_local_key_for_a_remote_one: E0308,
        "RemoteWindow::new(remote.address(), 8, buffer.local_key());",
        "RemoteWindow::new(remote.address(), 8, remote.key());";
}

// Stale bytes cannot be declared filled.
forbidden! {
    calling_a_sealed_method_through_a_bound: E0624,
        "fn fill(buffers: &mut impl Scatter) { buffers.set_filled(8) } fill(&mut buffer);",
        "fn fill(buffers: &mut impl Scatter) { let _ = buffers; } fill(&mut buffer);";
}
