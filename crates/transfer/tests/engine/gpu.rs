//! What is particular to pools on a GPU. Run these one at a time: freeing GPU memory waits for
//! every stream, another test's gated one included.

use std::time::Duration;

use kvferry_transfer::*;

use crate::{
    cuda::{GatedStream, stand_in},
    processes::Process,
    support::*,
};

const TRANSPORTS: [Transport; 2] = [Transport::Tcp, Transport::CudaIpc];

fn on_gpu(config: Config, cache: PagedCache) -> Rank {
    Rank::over(config, cache, |bytes| Pool::cuda(0, bytes).unwrap())
}

fn offer_unwritten(rank: &Rank, ids: &[u32]) -> Offer {
    let mut options = OfferOptions::default();
    options.layer_by_layer = true;
    rank.engine.offer_with(Ticket::random(), [Pages::new(ids.to_vec())], &options).unwrap()
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_and_host_pools_exchange_pages() {
    let gpu = on_gpu(config(Transport::SharedMemory), cache(200));
    let host = Rank::new(Transport::SharedMemory, cache(200));
    for (sender, receiver, transport) in
        [(&host, &gpu, Transport::SharedMemory), (&gpu, &host, Transport::Tcp)]
    {
        let (peer, to) = (receiver.connect(sender), shuffled(200, 190, 2));
        assert_eq!(peer.transport(), transport);
        for checksum in [false, true] {
            receiver.clear();
            let offer = sender.offer(5, &shuffled(200, 190, 1));
            ended(&peer.pull(offer.ticket(), pull(&to).checksum(checksum)).unwrap()).unwrap();
            receiver.assert_holds(5, &to);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_layers_leave_as_their_stream_writes_them() {
    for transport in TRANSPORTS {
        let [model, sender, receiver] = [0; 3].map(|_| on_gpu(config(transport), cache(32)));
        let (from, to, peer) =
            (shuffled(32, 30, 1), shuffled(32, 30, 2), receiver.connect(&sender));
        model.fill(5, &from);
        let (offer, mut stream) = (offer_unwritten(&sender, &from), GatedStream::new());
        let layer_bytes = sender.pool.size() / 4;
        for layer in 0..4 {
            let bytes = layer * layer_bytes..(layer + 1) * layer_bytes;
            stream.copy_behind_gate(&model.pool, &sender.pool, bytes);
            offer.mark_ready_after(layer as u32, stream.handle()).unwrap();
        }
        let transfer = peer.pull(offer.ticket(), pull(&to)).unwrap();
        for layer in 0..4 {
            let early = transfer.wait_for_layer_timeout(layer, Duration::from_millis(200));
            assert!(early.is_none(), "a layer left before it was written");
            stream.open_gate();
            transfer.wait_for_layer_timeout(layer, PATIENCE).unwrap().unwrap();
        }
        ended(&transfer).unwrap();
        receiver.assert_holds(5, &to);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_event_marks_only_the_pages_that_streams_had_at_the_call() {
    let [model, sender, receiver] = [0; 3].map(|_| on_gpu(config(Transport::Tcp), cache(4)));
    let (peer, mut gpu) = (receiver.connect(&sender), GatedStream::new());
    let streams = [0; 2].map(|_| sender.engine.open_stream(Ticket::random()).unwrap());
    let [kept, preempted] = &streams;
    let transfers = [(kept, [0, 1]), (preempted, [2, 3])]
        .map(|(stream, to)| peer.pull(stream.ticket(), pull(&to)).unwrap());
    model.fill(5, &[3, 2]);
    gpu.copy_behind_gate(&model.pool, &sender.pool, 0..sender.pool.size());
    streams.iter().for_each(|stream| stream.add([Pages::new([3])]).unwrap());
    sender.engine.mark_ready_after(&[kept, preempted], 3, gpu.handle()).unwrap();
    preempted.finish_after(gpu.handle()).unwrap();
    preempted.restart();
    preempted.add([Pages::new([3, 2])]).unwrap();
    kept.add([Pages::new([2]).tokens(16..32)]).unwrap();
    gpu.open_gate();
    eventually("one page lands", || receiver.holds_only(&[(5, &[0], 0..16)]));

    streams.iter().for_each(|stream| stream.finish_after(gpu.handle()).unwrap());
    transfers.iter().for_each(|transfer| _ = ended(transfer).unwrap());
    receiver.assert_holds_only(&[(5, &[0, 1], 0..32), (5, &[2, 3], 0..32)]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_stream_that_is_stuck_holds_up_neither_another_nor_the_engines_end() {
    let [sender, receiver] = [0; 2].map(|_| on_gpu(config(Transport::Tcp), cache(4)));
    let (peer, mut stuck, free) =
        (receiver.connect(&sender), GatedStream::new(), GatedStream::new());
    sender.fill(5, &[0, 1]);
    stuck.copy_behind_gate(&receiver.pool, &sender.pool, 0..16);
    let [never, soon] = [&[2][..], &[0, 1]].map(|ids| offer_unwritten(&sender, ids));
    never.mark_ready_after(3, stuck.handle()).unwrap();
    soon.mark_ready_after(3, free.handle()).unwrap();
    fetch(&peer, soon.ticket(), &[3, 2]).unwrap();
    drop(sender.engine);
    assert_eq!(released(&never), Release::Withdrawn);
    drop(stuck);
    receiver.assert_holds(5, &[3, 2]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_pieces_of_any_size_and_alignment_land_exactly() {
    // Longer than a pinned buffer, at odd addresses, and more than one launch's list holds.
    for (head_bytes, page_tokens, pages) in [(5 << 20, 1, 2), (16_385, 1, 9), (3, 64, 400)] {
        let mut source = PagedCache::new(1, 2, head_bytes, pages);
        (source.page_tokens, source.order) = (page_tokens, PageOrder::HeadsFirst);
        let mut target = source.clone();
        target.order = PageOrder::TokensFirst;
        for transport in TRANSPORTS {
            let [sender, receiver] =
                [&source, &target].map(|it| on_gpu(config(transport), it.clone()));
            let offer = sender.offer(5, &shuffled(pages, pages as usize - 1, 1));
            let (peer, to) = (receiver.connect(&sender), shuffled(pages, pages as usize - 1, 2));
            ended(&peer.pull(offer.ticket(), pull(&to).checksum(true)).unwrap()).unwrap();
            receiver.assert_holds(5, &to);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_virtual_memory_falls_back_to_tcp() {
    let (ticket, transport, all) = (Ticket::random(), Transport::CudaIpc, Vec::from_iter(0..256));
    let sender = Process::start("virtual", transport, "127.0.0.1:0", ticket);
    let receiver = on_gpu(config(transport), cache(256));
    let peer = receiver.engine.connect(&sender.address).unwrap();
    assert_eq!(peer.transport(), Transport::Tcp);
    fetch(&peer, ticket, &all).unwrap();
    receiver.assert_holds(1, &all);
}

#[test]
#[ignore = "needs the stand-in driver"]
fn stand_in_counts_few_calls_for_768_mib_of_fragmented_pages() {
    let layout = PagedCache::new(48, 4, 256, 512).layout("model", "bf16").unwrap();
    let pools = [0; 2].map(|_| Pool::cuda(0, layout.pool_bytes(0)).unwrap());
    for transport in TRANSPORTS {
        let start = |pool| Engine::new(config(transport), layout.clone(), [pool]).unwrap();
        let [sender, receiver] = pools.clone().map(start);
        let peer = receiver.connect(&sender.local_addr().to_string()).unwrap();
        let before = stand_in("calls", 0);
        let offer = sender.offer(Ticket::random(), [Pages::new(shuffled(512, 512, 1))]).unwrap();
        assert_eq!(fetch(&peer, offer.ticket(), &shuffled(512, 512, 2)).unwrap().bytes, 768 << 20);
        let calls = stand_in("calls", 0) - before;
        println!("{transport}: {calls} calls on both sides together");
        assert!((1..2000).contains(&calls));
    }
}

#[test]
#[ignore = "needs the stand-in driver"]
fn stand_in_that_pauses_for_several_leases_loses_no_link_and_no_offer() {
    for transport in TRANSPORTS {
        let mut impatient = with_lease(transport, Duration::from_secs(1));
        impatient.peer_timeout = impatient.lease;
        let [sender, receiver] = [0; 2].map(|_| on_gpu(impatient.clone(), cache(64)));
        let (peer, large) = (receiver.connect(&sender), Vec::from_iter(1..64));
        let offers = [sender.offer(1, &[0]), sender.offer(2, &large)];
        stand_in("pause", 3_000_000);
        let small = peer.pull(offers[0].ticket(), pull(&[0]).checksum(true)).unwrap();
        fetch(&peer, offers[1].ticket(), &large).unwrap();
        ended(&small).unwrap();
        receiver.assert_holds_only(&[(1, &[0], 0..16), (2, &large, 0..63 * 16)]);
    }
}

#[test]
#[ignore = "needs the stand-in driver"]
fn stand_in_fails_a_test_when_a_wait_is_missing() {
    for (waits, test, complaints) in [
        // If the test reads the pages on the late kernel's own stream, only the checksum can tell.
        ("kernels", "gpu_and_host_pools", &["wrong or stray bytes", "ChecksumMismatch"][..]),
        ("events", "gpu_layers_leave", &["a layer left before it was written"]),
    ] {
        let (passed, printed) = run_tests(&["--ignored", test], &[("STAND_IN_SKIP", waits)]);
        assert!(!passed && complaints.iter().any(|it| printed.contains(it)), "{printed}");
    }
}

#[test]
#[ignore = "needs the stand-in driver, and UCX built without CUDA"]
fn stand_in_pools_are_kept_from_a_library_that_cannot_move_them() {
    let layout = cache(1).layout("model", "bf16").unwrap();
    let pool = Pool::cuda(0, layout.pool_bytes(0)).unwrap();
    let error = Engine::new(config(Transport::Ucx), layout, [pool]).unwrap_err();
    assert!(error.to_string().contains("this UCX cannot move GPU memory"), "{error}");
}
