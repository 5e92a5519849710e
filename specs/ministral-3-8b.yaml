version: 1
extends: ministral3
checkpoint: mistralai/Ministral-3-8B-Instruct-2512-BF16
