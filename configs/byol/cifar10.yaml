# 32-pixel photos on two CPU cores, with mild crops and no blur for such small images.
epochs: 25
batch_size: 128
first_view: {crop_area: 0.4, blur: 0}
second_view: {crop_area: 0.4, blur: 0, solarize: 0}
optimizer: {warmup: 0.05}
monitor: {every: 500}
