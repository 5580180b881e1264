"""From a request to its tokens: jobs, the scheduler and the sampler."""
