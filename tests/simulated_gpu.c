// A ggml backend of simulated GPUs, which the tests load through GGML_BACKEND_PATH.
//
// Each card has buffers of its own, which libllama may not touch directly, and a limited memory that all processes
// share. The CPU backend does the computing. These variables describe the cards:
//
//   SIMULATED_GPU_MIB         each card's memory, separated by commas
//   SIMULATED_GPU_HIDDEN_MIB  memory that a card reports as free, but fails to allocate
//   SIMULATED_GPU_FOLDER      where each process records what it holds, in a file named CARD-PID

#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "ggml-backend-impl.h"
#include "ggml-cpu.h"

typedef struct {
    struct ggml_backend_device device;
    struct ggml_backend_buffer_type buffer_type;
    char name[16];
    size_t total, held;
} Card;

static Card cards[4];
static size_t n_cards, hidden;

static void record(Card *card) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%td-%d", getenv("SIMULATED_GPU_FOLDER"), card - cards, getpid());
    FILE *file = fopen(path, "w");
    fprintf(file, "%zu", card->held);
    fclose(file);
}

static size_t free_bytes(Card *card) {
    size_t free = card->total;
    DIR *folder = opendir(getenv("SIMULATED_GPU_FOLDER"));
    for (struct dirent *entry; (entry = readdir(folder));) {
        int index, pid;
        if (sscanf(entry->d_name, "%d-%d", &index, &pid) != 2 || index != card - cards || kill(pid, 0)) continue;
        char path[4096];
        size_t held;
        snprintf(path, sizeof path, "%s/%s", getenv("SIMULATED_GPU_FOLDER"), entry->d_name);
        FILE *file = fopen(path, "r");
        if (fscanf(file, "%zu", &held) == 1) free -= held;
        fclose(file);
    }
    closedir(folder);
    return free;
}

// Buffers are the CPU's, under another type.

static void free_buffer(ggml_backend_buffer_t buffer) {
    Card *card = buffer->buft->context;
    munmap(buffer->context, buffer->size);
    card->held -= buffer->size;
    record(card);
}

static ggml_backend_buffer_t alloc_buffer(ggml_backend_buffer_type_t type, size_t size) {
    Card *card = type->context;
    if (size + hidden > free_bytes(card)) return NULL;
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ggml_backend_buffer_t buffer = ggml_backend_cpu_buffer_from_ptr(memory, size);
    buffer->buft = type;
    buffer->iface.free_buffer = free_buffer;
    card->held += size;
    record(card);
    return buffer;
}

static const char *type_name(ggml_backend_buffer_type_t type) { return ((Card *)type->context)->name; }
static size_t alignment(ggml_backend_buffer_type_t type) { return 64; }

// A backend wraps one of the CPU's.

static const char *backend_name(ggml_backend_t backend) { return ggml_backend_dev_name(backend->device); }

static void free_backend(ggml_backend_t backend) {
    ggml_backend_free(backend->context);
    free(backend);
}

static enum ggml_status compute(ggml_backend_t backend, struct ggml_cgraph *graph) {
    return ggml_backend_graph_compute(backend->context, graph);
}

static ggml_backend_t init_backend(ggml_backend_dev_t device, const char *params) {
    static ggml_guid guid = {1};
    ggml_backend_t backend = malloc(sizeof *backend), cpu = ggml_backend_cpu_init();
    ggml_backend_cpu_set_n_threads(cpu, 1);
    *backend = (struct ggml_backend){
        &guid, {.get_name = backend_name, .free = free_backend, .graph_compute = compute}, device, cpu};
    return backend;
}

// The devices.

static const char *device_name(ggml_backend_dev_t device) { return ((Card *)device->context)->name; }
static const char *description(ggml_backend_dev_t device) { return "Simulated GPU"; }
static enum ggml_backend_dev_type device_type(ggml_backend_dev_t device) { return GGML_BACKEND_DEVICE_TYPE_GPU; }
static ggml_backend_buffer_type_t buffer_type(ggml_backend_dev_t device) { return &((Card *)device->context)->buffer_type; }
static bool supports_type(ggml_backend_dev_t device, ggml_backend_buffer_type_t type) { return type->device == device; }

static void memory(ggml_backend_dev_t device, size_t *free, size_t *total) {
    *free = free_bytes(device->context);
    *total = ((Card *)device->context)->total;
}

static void properties(ggml_backend_dev_t device, struct ggml_backend_dev_props *props) {
    *props = (struct ggml_backend_dev_props){.name = device_name(device), .description = description(device)};
    props->type = device_type(device);
    props->caps.mmap_support = true;
    memory(device, &props->memory_free, &props->memory_total);
}

static bool supports_op(ggml_backend_dev_t device, const struct ggml_tensor *op) {
    return ggml_backend_dev_supports_op(ggml_backend_reg_dev_get(ggml_backend_cpu_reg(), 0), op);
}

// Like CUDA, a card takes over a product of 32 or more tokens even if its weights lie in RAM.
static bool offload_op(ggml_backend_dev_t device, const struct ggml_tensor *op) {
    return (op->op == GGML_OP_MUL_MAT && op->ne[1] >= 32) || (op->op == GGML_OP_MUL_MAT_ID && op->ne[2] >= 32);
}

static const char *registry_name(ggml_backend_reg_t registry) { return "Simulated"; }
static size_t count(ggml_backend_reg_t registry) { return n_cards; }
static ggml_backend_dev_t nth(ggml_backend_reg_t registry, size_t index) { return &cards[index].device; }

ggml_backend_reg_t ggml_backend_init(void) {
    static struct ggml_backend_reg registry = {GGML_BACKEND_API_VERSION, {registry_name, count, nth}};
    if (n_cards) return &registry;
    hidden = getenv("SIMULATED_GPU_HIDDEN_MIB") ? strtoull(getenv("SIMULATED_GPU_HIDDEN_MIB"), NULL, 10) << 20 : 0;
    for (char *sizes = getenv("SIMULATED_GPU_MIB"); *sizes; sizes += *sizes == ',') {
        Card *card = &cards[n_cards];
        snprintf(card->name, sizeof card->name, "SIM%zu", n_cards++);
        card->total = strtoull(sizes, &sizes, 10) << 20;
        card->buffer_type = (struct ggml_backend_buffer_type){
            {.get_name = type_name, .alloc_buffer = alloc_buffer, .get_alignment = alignment}, &card->device, card};
        card->device = (struct ggml_backend_device){
            {device_name, description, memory, device_type, properties, init_backend, buffer_type,
             .supports_op = supports_op, .supports_buft = supports_type, .offload_op = offload_op},
            &registry, card};
    }
    return &registry;
}
