"""Speed and memory, beside Nchan and a plain baseline. The method: docs/reference/performance.md"""
