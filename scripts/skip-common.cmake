# Included by llama.cpp's project(). The binding forces this option on in the cache, though it never loads
# common/ or its HTTP library. An ordinary variable hides the cache entry.
set(LLAMA_BUILD_COMMON OFF)
