/* How fast this machine moves cold pages from one process to another when no engine is involved.
 * Prints the seconds of each request, one a line, and checks every byte off the clock. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>

#include "moves.h"
#include "pages.h"

#define USAGE                                                                                    \
    "usage: limits [-f] [-p] [-l LANES] [-b BYTES] [-g MICROSECONDS] [-n FILE -a IP] METHOD "    \
    "TOKENS...\n"                                                                                \
    "  METHOD  writev, vmsplice, process_vm_readv or stream\n"                                   \
    "  -f  fragmented pages    -p  pin to CPUs     -l  threads, and connections\n"               \
    "  -b  socket buffer size  -g  idle before each request\n"                                   \
    "  -n  the sender's network namespace          -a  the receiver's address, seen from there"
#define MAX_LANES 8

static enum { WRITEV, VMSPLICE, PROCESS_VM_READV, STREAM, METHOD_COUNT } method;
static const char *METHOD_NAMES[] = {"writev", "vmsplice", "process_vm_readv", "stream"};

static struct {
    bool fragmented, pinned;
    int lanes, buffer_bytes, gap_us;
    const char *sender_namespace, *address;
} options = {.lanes = 1, .address = "127.0.0.1"};

/* A thread on each side and the connection between them. Each moves an equal share. */
static struct lane {
    int index, socket, pipe[2];
    sem_t start, done;
    struct request request;
} lanes[MAX_LANES];

static struct pool source, target;
static pid_t sender;
static cpu_set_t allowed_cpus;

static void require(bool succeeded, const char *action) {
    if (!succeeded) err(1, "cannot %s", action);
}

/* On loopback, several lanes are fastest with both ends of each on one CPU; one lane, on two. */
static void take_cpu(const struct lane *lane, bool is_sender) {
    if (!options.pinned) return;
    int skip = (options.lanes == 1 ? is_sender : lane->index) % CPU_COUNT(&allowed_cpus), cpu = 0;
    while (!CPU_ISSET(cpu, &allowed_cpus) || skip--) cpu++;
    cpu_set_t one = {0};
    CPU_SET(cpu, &one);
    require(!sched_setaffinity(0, sizeof one, &one), "pin a thread");
}

static int tuned_socket(void) {
    int fd = socket(AF_INET, SOCK_STREAM, 0), yes = 1;
    require(!setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes), "set TCP_NODELAY");
    for (int name = SO_SNDBUF; options.buffer_bytes && name <= SO_RCVBUF; name++)
        require(!setsockopt(fd, SOL_SOCKET, name, &options.buffer_bytes, sizeof(int)), "set buffers");
    return fd;
}

static void move_share(const struct lane *lane, bool is_sender) {
    struct iovec from_list[UIO_MAXIOV], to_list[UIO_MAXIOV];
    int pieces = REGIONS * lane->request.count, end = pieces * (lane->index + 1) / options.lanes;
    int next_from = pieces * lane->index / options.lanes, next_to = next_from;
    while (next_from < end && next_to < end) {
        struct spans from = {from_list, 0}, to = {to_list, 0};
        if (is_sender || method > VMSPLICE)
            from.count = list_spans(&source, lane->request, &next_from, end, from_list);
        if (!is_sender) to.count = list_spans(&target, lane->request, &next_to, end, to_list);

        if (method == STREAM) stream(from, to);
        else if (method == PROCESS_VM_READV) read_process(sender, from, to);
        else if (!is_sender) receive(lane->socket, to);
        else if (method == VMSPLICE) send_spliced(lane->socket, lane->pipe, from);
        else send_copied(lane->socket, from);
    }
}

static void *send_on_demand(void *own_lane) {
    struct lane *lane = own_lane;
    take_cpu(lane, true);
    while (recv(lane->socket, &lane->request, sizeof lane->request, MSG_WAITALL) > 0)
        move_share(lane, true);
    _exit(0);
}

static _Noreturn void be_sender(struct sockaddr_in receiver) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (options.sender_namespace)
        require(!setns(open(options.sender_namespace, O_RDONLY), CLONE_NEWNET), "enter a namespace");
    stamp(&source);
    for (struct lane *lane = lanes; lane < lanes + options.lanes; lane++) {
        pthread_t thread;
        lane->socket = tuned_socket();
        require(!connect(lane->socket, (void *)&receiver, sizeof receiver), "connect");
        require(!pipe(lane->pipe) && fcntl(lane->pipe[0], F_SETPIPE_SZ, 1 << 20) > 0, "make a pipe");
        require(!pthread_create(&thread, NULL, send_on_demand, lane), "start a thread");
    }
    while (true) pause();
}

static _Noreturn void *receive_on_demand(void *own_lane) {
    struct lane *lane = own_lane;
    take_cpu(lane, false);
    while (true) {
        sem_wait(&lane->start);
        move_share(lane, false);
        sem_post(&lane->done);
    }
}

static void start_both_sides(void) {
    struct sockaddr_in own = {.sin_family = AF_INET, .sin_addr.s_addr = inet_addr(options.address)};
    socklen_t length = sizeof own;
    int listener = tuned_socket();
    require(!bind(listener, (void *)&own, length) && !listen(listener, MAX_LANES) &&
                !getsockname(listener, (void *)&own, &length),
            "listen");
    order_pages(&source, options.fragmented, 1);
    order_pages(&target, options.fragmented, 2);
    for (int index = 0; index < options.lanes; index++) lanes[index].index = index;
    reserve(&source, method == STREAM ? MAP_SHARED : MAP_PRIVATE);
    require((sender = fork()) >= 0, "fork");
    if (!sender) be_sender(own);

    reserve(&target, MAP_PRIVATE);
    memset(target.bytes, 0, POOL_BYTES);
    for (struct lane *lane = lanes; lane < lanes + options.lanes; lane++) {
        pthread_t thread;
        require((lane->socket = accept(listener, NULL, NULL)) >= 0, "accept");
        sem_init(&lane->start, 0, 0);
        sem_init(&lane->done, 0, 0);
        if (lane->index) require(!pthread_create(&thread, NULL, receive_on_demand, lane), "start a thread");
    }
    /* Page faults on the mapping belong to setting up, not to a request. */
    for (size_t at = 0; method == STREAM && at < POOL_BYTES; at += 4096)
        (void)*(volatile char *)(source.bytes + at);
    take_cpu(lanes, false);
}

static double timed_pull(struct request request) {
    struct timespec before, after;
    clock_gettime(CLOCK_MONOTONIC, &before);
    for (struct lane *lane = lanes; lane < lanes + options.lanes; lane++) {
        lane->request = request;
        if (method <= VMSPLICE) require(send(lane->socket, &request, sizeof request, 0) > 0, "ask");
    }
    for (int index = 1; index < options.lanes; index++) sem_post(&lanes[index].start);
    move_share(lanes, false);
    for (int index = 1; index < options.lanes; index++) sem_wait(&lanes[index].done);
    clock_gettime(CLOCK_MONOTONIC, &after);
    return (after.tv_sec - before.tv_sec) + (after.tv_nsec - before.tv_nsec) / 1e9;
}

static void read_options(int argc, char **argv) {
    int letter;
    while ((letter = getopt(argc, argv, "fpl:b:g:n:a:")) > 0) {
        if (letter == 'f') options.fragmented = true;
        else if (letter == 'p') options.pinned = true;
        else if (letter == 'l') options.lanes = atoi(optarg);
        else if (letter == 'b') options.buffer_bytes = atoi(optarg);
        else if (letter == 'g') options.gap_us = atoi(optarg);
        else if (letter == 'n') options.sender_namespace = optarg;
        else if (letter == 'a') options.address = optarg;
        else errx(2, USAGE);
    }
    if (optind == argc || options.lanes < 1 || options.lanes > MAX_LANES) errx(2, USAGE);
    while (strcmp(argv[optind], METHOD_NAMES[method]))
        if (++method == METHOD_COUNT) errx(2, USAGE);
    optind++;
}

int main(int argc, char **argv) {
    read_options(argc, argv);
    require(!sched_getaffinity(0, sizeof allowed_cpus, &allowed_cpus), "list the CPUs");
    start_both_sides();
    struct request request = {0, 0};
    for (char **tokens = argv + optind; *tokens; tokens++) {
        request = (struct request){(request.start + request.count) % PAGES, atoi(*tokens) / PAGE_TOKENS};
        if (request.count < 1 || request.count > PAGES)
            errx(2, "a request has %d to %d tokens", PAGE_TOKENS, PAGES * PAGE_TOKENS);
        if (options.gap_us) usleep(options.gap_us);
        printf("%.9f\n", timed_pull(request));
        check_and_wipe(&source, &target, request);
    }
    /* The sender's memory must be free before the next contender starts. */
    kill(sender, SIGKILL);
    waitpid(sender, NULL, 0);
}
